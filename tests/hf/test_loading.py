"""The names in `unstall.hf`, `from_pretrained`, and the model object."""

import codecs
import copy
import json
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import unstall.hf
from tests.hf.pairs import BACKENDS, load, padded, pair
from tests.support.checkpoints import copy_of, edit_json, random_model, tiny
from tests.support.old_checkpoints import write_early_llama, write_launch_falcon, write_replit
from tests.support.tokenizers import CHAT_TEMPLATE, write_byte_level, write_llama_pieces, write_replit_pieces
from unstall import UnstallError, UnstallWarning
from unstall.formats.tokenizer_files import read_tokenizer
from unstall.hf import AutoConfig, AutoModelForCausalLM, AutoTokenizer

IDS = torch.tensor([[5, 9, 4, 30]])
TEXTS = ["Hello big world", " Hello", "def f():\n    return  1\n"]


def encodings(model):
    return {part.encoding for part in model.unstall_model.placement.parts if part.name.startswith("layers")}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder, oracle = tmp_path_factory.mktemp("chatty"), random_model("llama", eos_token_id=0)
    oracle.save_pretrained(folder)
    return write_byte_level(folder, chat_template=CHAT_TEMPLATE, pad_token="<|endoftext|>"), oracle


def test_other_names_are_transformers_own():
    assert unstall.hf.TextStreamer is transformers.TextStreamer
    assert unstall.hf.GenerationConfig is transformers.GenerationConfig
    assert unstall.hf.generation is transformers.generation and unstall.hf.pipelines is transformers.pipelines
    assert unstall.hf.__version__ == transformers.__version__
    assert unstall.hf.LLaMAForCausalLM is unstall.hf.LlamaForCausalLM is type(pair()[0])
    with pytest.raises(ImportError):
        from unstall.hf import NoSuchForCausalLM  # noqa: F401


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
def test_multimodal_classes_stay_transformers_own_and_say_so():
    for name in ("AutoModelForImageTextToText", "Gemma3ForConditionalGeneration"):
        with pytest.warns(UnstallWarning, match=f"{name} is transformers' own.*AutoModelForCausalLM"):
            assert getattr(unstall.hf, name) is getattr(transformers, name)
    assert unstall.hf.T5ForConditionalGeneration is transformers.T5ForConditionalGeneration


def test_a_missing_package_says_what_to_install():
    script = "import sys; sys.modules['transformers'] = None; import unstall.hf"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "unstall.hf needs transformers" in errors and 'pip install "transformers>=' in errors


@pytest.mark.parametrize(
    ("keywords", "encoding"),
    [
        ({"load_in_8bit": True, "load_in_4bit": False}, "int8"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, "int4"),
        ({"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True)}, "int8"),
        ({"quantization_config": {"load_in_4bit": True}}, "int4"),
        ({"quantize": "int4"}, "int4"),
        ({"torch_dtype": torch.bfloat16, "attn_implementation": "flash_attention_2"}, "bfloat16"),
        ({"dtype": "float16", "torch_dtype": "auto", "low_cpu_mem_usage": True, "use_auth_token": False}, "float16"),
        ({"max_memory": {0: 0, "cpu": "1 GiB"}, "local_files_only": True, "revision": "main"}, "float32"),
    ],
)
def test_loading_keywords(keywords, encoding):
    model = AutoModelForCausalLM.from_pretrained(tiny("llama").folder, device_map={"": "cpu"}, **keywords)
    assert encodings(model) == {encoding}
    assert model.hf_device_map == {"": "cpu"} and next(model.parameters()).device == model.device == torch.device("cpu")
    assert model.get_memory_footprint() == model.unstall_model.placement.weight_bytes
    assert model.num_parameters() == tiny("llama").model.num_parameters()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"load_in_8bit": True, "load_in_4bit": True}, ValueError, "both int4 and int8"),
        ({"quantization_config": {"quant_method": "gptq"}}, ValueError, "gptq"),
        ({"device_map": {"": "disk"}}, ValueError, "disk"),
        ({"max_memory": {"cpu": "150KB"}}, UnstallError, "max_memory allows.*load_in_8bit=True"),
        ({"max_memory": {"cpu": "lots"}}, ValueError, "max_memory"),
        ({"gguf_file": "model.gguf"}, OSError, "no GGUF files"),
        ({"dtype": torch.int8}, ValueError, "dtype"),
        ({"quantization_config": "nf4"}, ValueError, "quantization_config"),
        ({"generation_config": "greedy"}, ValueError, "generation_config"),
        ({"ignore_mismatched_sizes": True}, ValueError, "does not support ignore_mismatched_sizes"),
        ({"subfolder": 3}, ValueError, "subfolder"),
        ({"no_such_keyword": 1}, TypeError, "no_such_keyword"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keywords, error, message):
    with pytest.raises(error, match=message) as raised:
        load(**keywords)
    assert isinstance(raised.value, UnstallError)


def test_a_changed_config_is_followed():
    folder = tiny("mistral").folder
    config = AutoConfig.from_pretrained(folder)
    config.sliding_window = 2
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, sliding_window=2)(IDS).logits
    assert not expected.allclose(tiny("mistral").model(IDS).logits, atol=1e-2)
    for model in (load("mistral", config=config), load("mistral", sliding_window=2, pad_token_id=7, temperature=1.0)):
        torch.testing.assert_close(model(IDS).logits, expected, atol=2e-4, rtol=1e-4)
    assert model.generation_config.pad_token_id == model.config.pad_token_id == 7


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize("variant", ["llama-linear", "gpt-neox"])
@pytest.mark.parametrize("scaling", [{"type": "linear", "factor": 2.0}, None])
def test_another_rotary_scaling_keeps_the_checkpoints_base(variant, scaling):
    folder = tiny(variant).folder
    rope = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0 if scaling else 1.0}
    expected = random_model(variant, rope_parameters=rope)(IDS).logits
    assigned = AutoConfig.from_pretrained(folder)
    assigned.rope_scaling = copy.copy(scaling)
    given = AutoConfig.from_pretrained(folder, rope_scaling=scaling)
    for keywords in ({"rope_scaling": scaling}, {"config": assigned}, {"config": given}):
        torch.testing.assert_close(load(variant, **keywords)(IDS).logits, expected, atol=2e-4, rtol=1e-4)


def test_a_long_context_that_must_be_asked_for_is_named():
    model = load("phi3-longrope")
    with pytest.raises(ValueError, match=r"context of 64 tokens.*up to 256"):
        model.generate(IDS.repeat(1, 20), max_new_tokens=1)
    with pytest.warns(UnstallWarning, match="up to 256"):
        model.generate(IDS.repeat(1, 15), max_new_tokens=8)


def test_what_the_model_would_have_to_ignore_is_refused():
    model, oracle = pair()
    for name, mistake in {
        "state_dict": model.state_dict,
        "load_state_dict": lambda: model.load_state_dict(oracle.state_dict(), strict=False),
        "token_type_ids": lambda: model(IDS, token_type_ids=IDS),
        "output_attentions": lambda: model(IDS, output_attentions=True),
        "labels": lambda: model(IDS, labels=IDS.tolist()),
    }.items():
        with pytest.raises(UnstallError, match=name):
            mistake()


@pytest.mark.parametrize("name", ["model", "lm_head", "transformer", "get_input_embeddings", "add_adapter"])
def test_a_member_that_is_lacking_says_how_to_get_it(name):
    model = pair()[0]
    assert not hasattr(model, name)
    for reach in (lambda: getattr(model, name), lambda: model.get_submodule(f"{name}.layers")):
        with pytest.raises(AttributeError, match=rf"no attribute '{name}'.*unstall\.hf\.accelerate") as raised:
            reach()
        assert isinstance(raised.value, UnstallError)


def test_a_module_that_would_never_run_cannot_be_set():
    model = load()
    with pytest.raises(UnstallError, match=r"lm_head.*unstall\.hf\.accelerate"):
        model.lm_head = torch.nn.Linear(48, 2)
    model.own_head = torch.nn.Linear(48, 2)
    assert model.get_submodule("own_head").out_features == 2


def test_moves_and_casts():
    model = load(dtype=None)
    inside = model.unstall_model
    assert model.eval().cpu().to("cpu").to(device=torch.device("cpu"), non_blocking=True) is model
    assert model.unstall_model is inside and not model.training
    assert model.half() is model and model.dtype == torch.float16 and encodings(model) == {"float16"}
    model.to(device="cpu", dtype=torch.bfloat16)
    assert next(model.parameters()).dtype == torch.bfloat16 and encodings(model) == {"bfloat16"}
    for mistake in (lambda: model.to("cuda:99"), model.double, model.train):
        with pytest.raises(UnstallError):
            mistake()
    expected = pair()[1].generate(IDS, max_new_tokens=8)
    assert model.float().generate(IDS, max_new_tokens=8).equal(expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_calling_the_model_gives_logits_and_loss(backend):
    model, oracle = pair("llama", backend)
    ours, theirs = model(IDS, labels=IDS), oracle(IDS, labels=IDS)
    torch.testing.assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits), atol=2e-4, rtol=1e-4)
    batch = padded([[5, 6], [7, 8, 9, 10]], 0)
    real = batch["attention_mask"].bool()
    for kept in (0, 1, 3):
        ours, theirs = (one(**batch, logits_to_keep=kept).logits[real[:, -kept:]] for one in (model, oracle))
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def test_an_early_llama_loads_with_one_warning_and_the_right_ids(tmp_path):
    write_early_llama(tmp_path)
    with pytest.warns(UnstallWarning) as caught:
        tokenizer = unstall.hf.LlamaTokenizer.from_pretrained(tmp_path, padding_side="left")
        model = unstall.hf.LlamaForCausalLM.from_pretrained(tmp_path)
    assert len(caught) == 1
    assert (tokenizer.unk_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id) == (0, 1, 2)
    tokenizer.pad_token_id = 0
    batch = tokenizer(["Hello", "Once upon a time"], return_tensors="pt", padding=True)
    assert batch.input_ids[1, 0] == 1
    script = [[[batch.input_ids[0, -1].item(), 2], 99.0], [[batch.input_ids[1, -1].item(), 1], 99.0]]
    with pytest.warns(UnstallWarning, match="sequence_bias"):
        new = model.generate(**batch, max_new_tokens=3, sequence_bias=script)[:, -3:].tolist()
    assert new[0] == [2, 2, 2] and new[1][0] == 1 and min(new[1]) >= 0 and new[1][1] != 2


@pytest.mark.parametrize("write", [write_early_llama, write_replit, write_launch_falcon])
def test_old_tokenizers_agree_with_unstalls_and_round_trip(write, tmp_path):
    write(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    for text in TEXTS:
        ids = tokenizer(text).input_ids
        assert ids == read_tokenizer(tmp_path).encode(text)
        decoded = tokenizer.decode([*ids, 319, tokenizer.eos_token_id], skip_special_tokens=True)
        assert decoded == (text.lstrip() if write is write_early_llama else text)


def test_a_vocabulary_file_can_be_named_directly(tmp_path):
    expected = AutoTokenizer.from_pretrained(write_replit_pieces(tmp_path))(TEXTS).input_ids
    path = (tmp_path / "spiece.model").rename(tmp_path / "mine.model")
    assert AutoTokenizer.from_pretrained(path)(TEXTS).input_ids == expected


def test_a_sentencepiece_llama_tokenizer_acts_as_transformers_does(tmp_path):
    write_llama_pieces(tmp_path, add_bos_token=True, chat_template=CHAT_TEMPLATE, model_max_length=99)
    ours = AutoTokenizer.from_pretrained(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, legacy=False)  # the default from version 5 on
    assert dict(ours(TEXTS)) == dict(theirs(TEXTS)) and ours.model_max_length == 99
    chat = [{"role": "user", "content": "A llama 🦙"}]
    assert ours.apply_chat_template(chat, return_dict=True) == theirs.apply_chat_template(chat, return_dict=True)
    assert ours.batch_decode(ours(TEXTS).input_ids) == theirs.batch_decode(ours(TEXTS).input_ids)


@pytest.mark.parametrize("oddity", ["byte-order mark", "code of its own"])
def test_a_tokenizer_that_transformers_cannot_read_gives_the_clean_ones_ids(oddity, tmp_path):
    write_byte_level(tmp_path, chat_template=CHAT_TEMPLATE)
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.post_processor = tokenizers.processors.TemplateProcessing("a b $A", special_tokens=[("a", 7), ("b", 8)])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    clean = AutoTokenizer.from_pretrained(tmp_path)
    if oddity == "byte-order mark":
        for path in tmp_path.glob("*.json"):
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    else:
        edit_json(
            tmp_path / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["a.Own", None]}
        )
    odd = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    assert odd(TEXTS).input_ids == clean(TEXTS).input_ids and odd("").input_ids == [7, 8]
    assert (odd.eos_token_id, odd.chat_template) == (clean.eos_token_id, CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("content", "message"),
    [("version https://git-lfs.github.com/spec/v1", "Git LFS"), ('{"vers', "cannot be read"), ("{}", "cannot be read")],
)
def test_a_damaged_tokenizer_says_what_it_is(content, message, tmp_path):
    (write_byte_level(tmp_path) / "tokenizer.json").write_text(content)
    with pytest.raises(UnstallError, match=message):
        AutoTokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mpt", {"attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 2, "attn_pdrop": 0.0}}),
        ("llama", {"initializer_range": 2}),
    ],
)
def test_a_config_that_transformers_finds_invalid_loads(variant, changes, tmp_path):
    folder = copy_of(variant, tmp_path, **changes)
    for config in (None, AutoConfig.from_pretrained(folder)):
        model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32, device_map="cpu")
        assert model.generate(IDS, max_new_tokens=4).equal(pair(variant)[0].generate(IDS, max_new_tokens=4))


def test_auto_config_reads_old_configs(tmp_path):
    write_launch_falcon(tmp_path / "falcon")
    falcon = AutoConfig.from_pretrained(tmp_path / "falcon", trust_remote_code=True)
    assert isinstance(falcon, transformers.FalconConfig) and (falcon.num_hidden_layers, falcon.num_kv_heads) == (2, 2)
    write_replit(tmp_path / "replit", early=True)
    replit = AutoConfig.from_pretrained(tmp_path / "replit", max_seq_len=512)
    replit.attn_config["clip_qkv"] = 6.0
    assert (replit.hidden_size, replit.max_seq_len) == (160, 512)
    assert json.loads(replit.to_json_string(use_diff=False))["attn_config"]["clip_qkv"] == 6.0


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")  # a pipeline's own temperature is not the user's mistake
@pytest.mark.parametrize("make", ["by name", "from the object", "transformers' own"])
def test_pipelines_give_transformers_text(make, chatty):
    folder, oracle = chatty
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    if make == "by name":
        ours = unstall.hf.pipeline("text-generation", model=str(folder), device=-1, dtype=torch.float32, threads=1)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        maker = unstall.hf if make == "from the object" else transformers
        ours = maker.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    theirs = transformers.pipeline("text-generation", model=oracle, tokenizer=tokenizer, device="cpu")
    assert ("LlamaForCausalLM" in repr(ours)) == ("LlamaForCausalLM" in repr(theirs))
    for prompt, options in ((TEXTS, {"batch_size": 3}), ([{"role": "user", "content": "Hello"}], {"num_beams": 2})):
        call = {"max_new_tokens": 8, "do_sample": False, **options}
        assert ours(prompt, **call) == theirs(prompt, **call)
