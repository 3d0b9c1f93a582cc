"""Old checkpoints load as they are, with their mistakes repaired and none of their code run."""

import warnings
from functools import partial

import pytest

from tests.support import old_checkpoints as old
from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    copy_of,
    edit_json,
    oracle_logits,
    reference_logits,
    some_ids,
)
from tests.support.tokenizers import END_OF_TEXT, write_byte_level, write_llama_pieces
from unstall.core.errors import UnstallWarning
from unstall.formats.opening import read_config

pytestmark = pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")

# writer, stored type, (BOS, EOS), warnings
OLD = {
    "early-llama": (old.write_early_llama, "float16", (1, 2), 1),
    "falcon-40b": (old.write_launch_falcon, "bfloat16", (11, 11), 1),
    "falcon-7b": (partial(old.write_launch_falcon, size="7b"), "bfloat16", (11, 11), 1),
    "replit": (old.write_replit, "float32", (None, 1), 0),
    "early-replit": (partial(old.write_replit, early=True), "float32", (None, 1), 0),
    "starcoder": (old.write_starcoder, "float32", (0, 0), 0),
}


@pytest.mark.parametrize("name", OLD)
def test_old_checkpoint(name, tmp_path):
    import transformers

    write, dtype, (bos, eos), warning_count = OLD[name]
    model, ids = write(tmp_path), some_ids()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoint = checkpoint_of(tmp_path)
        logits = reference_logits(checkpoint, ids)
    assert_same_logits(logits, oracle_logits(model, ids))
    assert len(caught) == warning_count
    assert checkpoint.spec.head.tied == model.config.tie_word_embeddings
    assert (checkpoint.stored_dtype, checkpoint.end_tokens) == (dtype, (eos,))
    assert [checkpoint.generation.get(f"{role}_token_id") for role in ("bos", "eos", "pad")] == [bos, eos, None]

    config = transformers.AutoConfig.for_model(**checkpoint.config)
    assert type(config) is type(model.config)
    assert checkpoint_of(tmp_path, config=config.to_dict(), tokenizer=write_plain(tmp_path)).spec == checkpoint.spec
    assert read_config(tmp_path)["model_type"] == config.model_type


def write_plain(folder):
    """A tokenizer with no EOS, against which no id is provably wrong."""
    (folder / "generation_config.json").unlink()
    return write_byte_level(folder / "plain", eos_token=None)


def test_early_llama_prompts_start_with_the_real_bos(tmp_path):
    old.write_early_llama(tmp_path)
    with pytest.warns(UnstallWarning, match="eos_token_id 1 is now 2; pad_token_id -1 is now unset"):
        checkpoint = checkpoint_of(tmp_path)
    assert checkpoint.tokenizer.encode("Hello")[0] == 1
    assert checkpoint.spec.context == 256


def test_every_end_token_counts(tmp_path):
    write_llama_pieces(copy_of("llama", tmp_path, bos_token_id=1, eos_token_id=9))
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 7], temperature=0.6)
    checkpoint = checkpoint_of(tmp_path)
    assert set(checkpoint.end_tokens) == {2, 7, 9}
    assert (checkpoint.generation["eos_token_id"], checkpoint.generation["temperature"]) == ([2, 7], 0.6)


def test_a_chat_fine_tune_keeps_its_base_models_end_token(tmp_path):
    write_byte_level(
        copy_of("llama", tmp_path, bos_token_id=1, eos_token_id=2),
        special=("<pad>", "<s>", END_OF_TEXT, "<|im_end|>"),
        eos_token="<|im_end|>",
    )
    assert set(checkpoint_of(tmp_path).end_tokens) == {2, 3}


def test_settings_come_from_the_config_when_there_is_no_generation_config(tmp_path):
    copy_of("llama-relu", tmp_path, max_length=4096, eos_token_id=5)
    (tmp_path / "generation_config.json").unlink()
    checkpoint = checkpoint_of(tmp_path)
    assert checkpoint.generation == {"max_length": 4096, "eos_token_id": 5, "use_cache": True}
    assert checkpoint.spec.context == 256


def test_an_id_outside_the_vocabulary_gives_way_to_the_tokenizers(tmp_path):
    write_byte_level(copy_of("starcoder", tmp_path, eos_token_id=50256))
    with pytest.warns(UnstallWarning, match="eos_token_id 50256 is now 0"):
        assert checkpoint_of(tmp_path).end_tokens == (0,)


def test_a_prompt_wrapper_that_was_not_run_is_reported(tmp_path):
    write_byte_level(copy_of("falcon-40b", tmp_path, custom_pipelines={"text-generation": {"impl": "h2o.Pipeline"}}))
    with pytest.warns(UnstallWarning, match="was not run"):
        checkpoint_of(tmp_path)
    assert checkpoint_of(tmp_path, chat_template="{{ messages[0].content }}").tokenizer.templates.sources
