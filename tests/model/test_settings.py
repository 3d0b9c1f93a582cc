"""Each setting of `generation_config.json` that changes the result is followed, or named in a warning."""

import json
import re
import shutil

import pytest

import unstall

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")


@pytest.fixture
def load_with(folder, tmp_path):
    def load(**settings):
        copy = shutil.copytree(folder, tmp_path / "copy")
        (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, **settings}))
        return unstall.load(copy, device="cpu")

    return load


@pytest.mark.parametrize(
    "setting",
    [
        lambda token: {"suppress_tokens": [token, 10**6]},
        lambda token: {"bad_words_ids": [[token]]},
        lambda token: {"sequence_bias": [[[token], -1000.0]]},
    ],
)
def test_a_banned_token_is_not_drawn_unless_the_caller_says_so(model, load_with, setting):
    logits = model.logits(model.tokenize("Hello"))[-1]
    second, first = logits.argsort()[-2:].tolist()
    with load_with(**setting(first)) as banning:
        assert banning.generate("Hello", max_new_tokens=1).token_ids == [second]
        assert banning.generate("Hello", max_new_tokens=1, logit_bias={0: -1}).token_ids == [second]
        assert banning.generate("Hello", max_new_tokens=1, logit_bias={first: 0}).token_ids == [first]


def test_bad_words_never_ban_the_end_token(load_with):
    with load_with(bad_words_ids=[[2]]) as model:
        assert model.generate("Hello", choices=["a"]).finish_reason == "stop"


def test_stop_strings_end_the_text(model, load_with):
    text = model.generate("Hello", max_new_tokens=20).text
    with load_with(stop_strings=[text[5:8]]) as stopping:
        assert stopping.generate("Hello", max_new_tokens=20).text == text[: text.index(text[5:8])]
        assert stopping.generate("Hello", max_new_tokens=20, stop=[]).text == text


def test_what_is_not_followed_is_named(load_with):
    settings = {"num_beams": 4, "no_repeat_ngram_size": 3, "bad_words_ids": [[5, 6]], "max_length": 50, "min_length": 9}
    with pytest.warns(unstall.UnstallWarning) as caught, load_with(**settings):
        [message] = [str(warning.message) for warning in caught]
    assert all(name in message for name in settings)


def test_settings_at_their_idle_values_pass_in_silence(load_with):
    idle = {"num_beams": 1, "max_length": 20, "min_length": 0, "begin_suppress_tokens": [], "length_penalty": 2.0}
    with load_with(**idle, use_cache=False, epsilon_cutoff=0.0) as model:
        assert len(model.generate("Hello", max_new_tokens=30, ignore_eos=True).token_ids) == 30


@pytest.mark.parametrize(
    "setting", [{"suppress_tokens": 35}, {"bad_words_ids": [3]}, {"sequence_bias": [[[3], "x"]]}, {"top_p": 7}]
)
def test_a_malformed_setting_is_named_and_left_out(load_with, setting):
    with pytest.warns(unstall.UnstallWarning, match=f"Ignoring {next(iter(setting))}"), load_with(**setting) as model:
        assert model.generate("Hello", max_new_tokens=1).token_ids


def test_every_setting_that_transformers_has_is_accounted_for():
    from transformers import GenerationConfig

    from unstall.api import defaults

    read = {"do_sample", "max_length", "sequence_bias", "bad_words_ids", "suppress_tokens", "eos_token_id"}
    with_beams_only = {"early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"}
    no_other_tokens = {"renormalize_logits", "remove_invalid_values", "bos_token_id", "pad_token_id"}
    about_speed_or_output = (
        "^_|cache|compile|assistant|lookup|lookbehind|matching_ngram|speculation|mtp|output_|return_dict|prefill_chunk"
        "|continuous_batching|decoder_start|transformers_version"
    )
    known = {*defaults._OPTIONS, *defaults._NOT_FOLLOWED, *read, *with_beams_only, *no_other_tokens}
    assert [
        name for name in vars(GenerationConfig()).keys() - known if not re.search(about_speed_or_output, name)
    ] == []
