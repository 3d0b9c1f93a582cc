"""Falcon-40B as it was launched, and a fine-tune of it, as a library: none of their code runs, and callers share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import unstall.hf as transformers
from tests.hf.pairs import assert_same_output, record_steps
from tests.support.checkpoints import edit_json
from tests.support.old_checkpoints import write_launch_falcon
from unstall import UnstallWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*were repaired")
PROMPT = "Once upon a time there was"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("falcon-40b")
    return folder, write_launch_falcon(folder)


def test_the_model_gpus_script_runs_and_a_late_token_is_as_little_work_as_an_early_one(checkpoint, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint[0])
    pipeline = transformers.pipeline(
        "text-generation",
        model=str(checkpoint[0]),
        tokenizer=tokenizer,
        torch_dtype=torch.float16,
        trust_remote_code=True,
        device_map="auto",
        draft=None,
    )
    steps = record_steps(pipeline.model, monkeypatch)
    sequences = pipeline(
        PROMPT,
        max_length=200,
        min_length=200,
        do_sample=True,
        top_k=10,
        num_return_sequences=1,
        eos_token_id=tokenizer.eos_token_id,
    )

    assert sequences[0]["generated_text"].startswith(PROMPT)
    assert len(steps) == 200 - len(tokenizer(PROMPT).input_ids)
    assert {len(step.tokens) for step in steps[1:]} == {1}


def test_it_gives_todays_falcons_result_and_ends_at_the_real_end_token(checkpoint):
    folder, original = checkpoint
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt", return_token_type_ids=True)
    call = {"max_new_tokens": 24, "return_dict_in_generate": True, "output_scores": True}
    assert_same_output(model.generate(**inputs, **call), original.generate(inputs.input_ids, **call))
    assert model.generation_config.eos_token_id == 11


def test_a_fine_tune_loads_without_its_pipeline_code(tmp_path):
    write_launch_falcon(tmp_path)
    wrapper = {"impl": "h2oai_pipeline.H2OTextGenerationPipeline", "pt": "AutoModelForCausalLM"}
    edit_json(tmp_path / "config.json", custom_pipelines={"text-generation": wrapper})
    (tmp_path / "h2oai_pipeline.py").write_text("raise SystemExit('the pipeline code was run')")
    options = {"min_new_tokens": 2, "max_new_tokens": 8, "do_sample": False, "num_beams": 2}
    options |= {"repetition_penalty": 1.2, "renormalize_logits": True}

    with pytest.warns(UnstallWarning, match="was not run"), pytest.warns(UnstallWarning, match="prompt_type"):
        generate_text = transformers.pipeline(
            model=str(tmp_path), trust_remote_code=True, prompt_type="human_bot", model_kwargs={"use_cache": True}
        )
    written_out = generate_text("<human>: Hello\n<bot>:", return_full_text=False, **options)
    template = "{% for message in messages %}<human>: {{ message.content }}\n{{ '' }}{% endfor %}<bot>:"
    chat = transformers.pipeline(model=str(tmp_path), chat_template=template)
    assert chat([{"role": "user", "content": "Hello"}], return_full_text=False, **options) == written_out


def test_a_servers_threads_share_one_model_and_are_batched(checkpoint, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint[0], dtype=torch.float32, draft=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint[0])
    requests = [tokenizer(f"{PROMPT} {number}", return_tensors="pt") for number in range(6)]
    together = threading.Barrier(len(requests))

    def handle(inputs, wait=together.wait):
        wait()
        return model.generate(**inputs, max_new_tokens=100, min_new_tokens=100).tolist()

    alone = [handle(inputs, wait=lambda: None) for inputs in requests]
    steps = record_steps(model, monkeypatch)
    with ThreadPoolExecutor(len(requests)) as pool:
        assert list(pool.map(handle, requests)) == alone
    assert len(steps) < 100 * len(requests) and max(len(step.page_tables) for step in steps) > 1
