"""An early Llama conversion in 8 bits, called with a `GenerationConfig` and asked for its scores."""

import peft
import pytest
import torch
import transformers

from tests.hf.pairs import assert_same_output, record_steps
from tests.support.old_checkpoints import write_early_llama
from unstall import UnstallWarning
from unstall.hf import GenerationConfig, LlamaForCausalLM, LlamaTokenizer, PeftModel, pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*were repaired", "ignore:Without do_sample")
PROMPT = "Once upon a time there was a llama."


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-7b-hf")
    return folder, write_early_llama(folder)


def script(model, tokenizer):
    input_ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"].to(model.device)
    generation_config = GenerationConfig(temperature=0.6, top_p=0.95, repetition_penalty=1.15)
    with torch.no_grad():
        return model.generate(
            input_ids=input_ids,
            generation_config=generation_config,
            return_dict_in_generate=True,
            output_scores=True,
            max_new_tokens=128,
        )


def test_the_script_runs_with_one_call_into_the_back_end_for_each_token(checkpoint, monkeypatch):
    tokenizer = LlamaTokenizer.from_pretrained(checkpoint[0])
    model = LlamaForCausalLM.from_pretrained(checkpoint[0], load_in_8bit=True, device_map="auto")
    steps = record_steps(model, monkeypatch)
    with pytest.warns(UnstallWarning, match="do_sample"):
        output = script(model, tokenizer)

    assert tokenizer.decode(output.sequences[0]).startswith(f"<s> {PROMPT}")
    assert len(steps) <= len(output.scores) + 1
    assert not any(draw.keep_logits for step in steps for draw in step.draws)
    expected = script(checkpoint[1], tokenizer).scores[0]
    assert (output.scores[0].cpu() - expected).norm() < 0.05 * expected.norm()


def test_unquantised_it_gives_transformers_result(checkpoint):
    tokenizer = LlamaTokenizer.from_pretrained(checkpoint[0])
    model = LlamaForCausalLM.from_pretrained(checkpoint[0], torch_dtype=torch.float32, device_map="cpu")
    assert_same_output(script(model, tokenizer), script(checkpoint[1], tokenizer))


def test_so_does_the_pipeline(checkpoint):
    folder, original = checkpoint
    options = {"max_length": 64, "do_sample": False, "repetition_penalty": 1.15}
    ours = pipeline("text-generation", model=str(folder), torch_dtype=torch.float32, device_map="auto", **options)
    theirs = transformers.pipeline("text-generation", model=original, tokenizer=ours.tokenizer, device="cpu", **options)
    assert ours(PROMPT) == theirs(PROMPT)
    in_8_bits = pipeline("text-generation", model=str(folder), model_kwargs={"load_in_8bit": True}, **options)
    assert in_8_bits.model.is_loaded_in_8bit and in_8_bits(PROMPT)[0]["generated_text"].startswith(PROMPT)


def test_so_does_a_lora_script_that_repairs_the_ids_itself_and_uses_beams(tmp_path):
    base, lora = tmp_path / "base", tmp_path / "lora"
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=2, init_lora_weights=False)
    original = peft.get_peft_model(write_early_llama(base), settings).eval()
    original.save_pretrained(lora, safe_serialization=False)

    tokenizer = LlamaTokenizer.from_pretrained(base)
    model = LlamaForCausalLM.from_pretrained(
        base, load_in_8bit=False, torch_dtype=torch.float32, device_map={"": "cpu"}
    )
    model = PeftModel.from_pretrained(model, lora, torch_dtype=torch.float32, device_map={"": "cpu"})
    model.config.pad_token_id = tokenizer.pad_token_id = 0
    model.config.bos_token_id, model.config.eos_token_id = 1, 2
    model = torch.compile(model.eval(), backend="eager")  # the default one takes seconds to import
    call = {"input_ids": tokenizer(PROMPT, return_tensors="pt")["input_ids"], "max_new_tokens": 16}
    call |= {"return_dict_in_generate": True, "output_scores": True}
    call["generation_config"] = GenerationConfig(temperature=0.1, top_p=0.75, top_k=40, num_beams=4)
    assert_same_output(model.generate(**call), original.generate(**call))
