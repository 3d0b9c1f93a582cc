"""Naming a GGUF model: by its path, its folder, or its repository and type; whole or split."""

import pytest

import unstall
from tests.support.checkpoints import checkpoint_of, copy_of, reference_logits, some_ids
from tests.support.gguf_files import relu_llama, write_gguf, write_powerinfer
from tests.support.hub import COMMIT, NAME, serving
from unstall.core.errors import ArgumentError, CheckpointError

TYPES = {"Q8_0": "Q8_0", "F16": "F16", "BF16": "BF16", "Q6_K": "Q5_0", "Q6_K_L": "F32", "UD-Q8_0": "Q4_0"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Each file holds another type, by which a test can tell which was chosen."""
    folder, contents = tmp_path_factory.mktemp("repository"), relu_llama(128, 512)
    for name, kind in TYPES.items():
        write_gguf(folder / f"Tiny-{name}.gguf", contents, kind)
    write_gguf(folder / "Q4_K_M" / "Tiny-Q4_K_M.gguf", contents, "Q4_0", parts=3)
    (folder / "mmproj-F16.gguf").write_bytes(b"unneeded")
    return folder


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    with serving(repository, tmp_path / "cache", monkeypatch) as served:
        yield served


def kind_of(checkpoint):
    return checkpoint.stored["head"].name


@pytest.mark.parametrize(
    ("wanted", "kind"),
    [("q8_0", "q8_0"), ("F16", "float16"), ("Q6_K", "q5_0"), ("ud-q8_0", "q4_0"), ("tiny-bf16.GGUF", "bfloat16")],
)
def test_a_type_or_a_files_name_chooses_in_any_letter_case(wanted, kind, repository):
    assert kind_of(checkpoint_of(f"{repository}:{wanted}")) == kind


def test_a_bare_repository_lists_its_choices(hub):
    choices = "Q4_K_M, BF16, F16, Q6_K, Q6_K_L, Q8_0, UD-Q8_0"
    with pytest.raises(ArgumentError, match=f"{NAME}:Q4_K_M. The choices are {choices}."):
        unstall.load(NAME)
    with pytest.raises(ArgumentError, match=f"no GGUF model that 'Q2_K' names.*{choices}"):
        unstall.load(f"{NAME}:Q2_K")
    assert not hub.downloads and not hub.ranged_bytes


def test_describing_reads_only_the_header_and_loading_only_the_chosen_files(hub, repository):
    checkpoint = checkpoint_of(f"{NAME}:f16")
    assert checkpoint.tokenizer and checkpoint.identity() is None and not hub.downloads
    assert hub.ranged_bytes < (repository / "Tiny-F16.gguf").stat().st_size / 10
    for _ in range(2):
        hub.requests.clear()
        with unstall.load(f"hf.co/{NAME}:q4_k_m", device="cpu") as model:
            assert model.generate("Hello", max_new_tokens=2).token_ids
    assert hub.downloads == [f"Q4_K_M/Tiny-Q4_K_M-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
    assert not hub.requests


def test_a_cached_file_does_not_stand_in_for_another(hub):
    checkpoint_of(f"{NAME}:UD-Q8_0").open_weights()
    assert kind_of(checkpoint_of(f"{NAME}:Q8_0")) == "q8_0"


def test_a_files_address_and_a_revision(hub):
    for source in (
        f"{NAME}/Tiny-Q8_0.gguf",
        f"https://huggingface.co/{NAME}/resolve/main/Tiny-Q8_0.gguf?download=true",
    ):
        assert kind_of(checkpoint_of(source)) == "q8_0"
    with pytest.raises(CheckpointError, match="no revision 'other'"):
        checkpoint_of(f"{NAME}:Q8_0", revision="other")
    assert COMMIT in hub.requests[-2]


def test_statistics_are_downloaded_with_their_model(tmp_path, monkeypatch):
    made = write_powerinfer(tmp_path / "repository", statistics=True)
    with serving(tmp_path / "repository", tmp_path / "cache", monkeypatch) as hub:
        assert (checkpoint_of(f"{NAME}:powerinfer").neuron_counts()[1] == made.counts[1]).all()
        assert not any(name.endswith(".gguf") for name in hub.downloads)
        checkpoint_of(f"{NAME}:powerinfer").download()
        hub.requests.clear()
        assert len(checkpoint_of(f"{NAME}:powerinfer").neuron_counts()) == 2 and not hub.requests


def test_a_split_model_equals_the_whole_and_needs_every_part(tmp_path):
    whole = reference_logits(checkpoint_of(write_gguf(tmp_path / "whole" / "model.gguf", relu_llama())), some_ids(4))
    first = write_gguf(tmp_path / "split" / "model.gguf", relu_llama(), parts=3)
    second, third = (first.with_name(f"model-0000{part}-of-00003.gguf") for part in (2, 3))
    for source in (first, third, first.parent):
        assert (reference_logits(checkpoint_of(source), some_ids(4)) == whole).all()
    second.unlink()
    with pytest.raises(CheckpointError, match=f"split into 3 files.*{second.name}"):
        checkpoint_of(first)
    with pytest.raises(CheckpointError, match="under their own names"):
        checkpoint_of(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_is_known_by_its_content_and_safetensors_beside_it_come_first(tmp_path):
    assert checkpoint_of(write_gguf(tmp_path / "sha256-0123", relu_llama())).spec.width == 64
    both = copy_of("llama", tmp_path / "both")
    write_gguf(both / "model-F32.gguf", relu_llama())
    assert (checkpoint_of(both).spec.width, checkpoint_of(f"{both}:F32").spec.width) == (48, 64)
    with pytest.raises(CheckpointError, match="no file"):
        checkpoint_of(tmp_path / "absent.gguf")


def test_the_identity_follows_the_file_and_the_activation(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", relu_llama())
    first = checkpoint_of(path).identity()
    assert checkpoint_of(path).identity() == first != checkpoint_of(path, activation="relu").identity()
    assert checkpoint_of(write_gguf(path, relu_llama(seed=1), "F16")).identity() != first


def test_a_draft_in_another_type_leaves_the_text_alone(repository):
    texts = []
    for draft in (None, f"{repository}:Q4_K_M"):
        with unstall.load(f"{repository}:Q8_0", device="cpu", draft=draft) as model:
            texts.append(model.generate("Hello", max_new_tokens=12))
    assert texts[0].token_ids == texts[1].token_ids and texts[1].timings.drafted_tokens


def test_transformers_gguf_file_keyword(repository):
    from unstall.hf import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

    chosen = {"pretrained_model_name_or_path": repository, "gguf_file": "Tiny-Q8_0.gguf"}
    assert AutoConfig.from_pretrained(**chosen).intermediate_size == 512
    tokenizer, model = AutoTokenizer.from_pretrained(**chosen), AutoModelForCausalLM.from_pretrained(**chosen)
    output = model.generate(**tokenizer("Hello", return_tensors="pt").to(model.device), max_new_tokens=6)
    with unstall.load(repository / "Tiny-Q8_0.gguf") as ours:
        assert output[0].tolist() == [*ours.tokenize("Hello"), *ours.generate("Hello", max_new_tokens=6).token_ids]
        chat = [{"role": "user", "content": "Hello"}]
        assert tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == ours.tokenize(chat)
    piped = pipeline("text-generation", str(repository), model_kwargs={"gguf_file": "Tiny-Q8_0.gguf"})
    assert piped.tokenizer("Hello")["input_ids"] == tokenizer("Hello")["input_ids"]
