"""A mixture of experts that is larger than the GPU is placed by the planner, with no flags found by trial and error."""

import pytest

import unstall
from tests.cli.test_plan import plan
from tests.support.checkpoints import edit_json, oracle_logits, random_model
from tests.support.real_configs import write_config
from unstall.backends.torch.streaming import Streamed
from unstall.core.errors import ArgumentError, CapacityError
from unstall.doctor import speed
from unstall.doctor.inventory import list_weights

GIB = 2**30
SMALL_GPU = ("--gpu", "4060", "--quantize", "int4", "--ram", "32", "--threads", "8")
LAYERS, EXPERT_BYTES = 6, 3 * 64 * 128 * 4
STANDING_IN = {"backend": "torch", "device": "cpu", "dtype": "float32", "threads": 1, "context": 512}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "num_experts": 16, "num_hidden_layers": LAYERS}
    theirs, folder = random_model("qwen3-moe", max_position_embeddings=512, **sizes), tmp_path_factory.mktemp("mixture")
    theirs.save_pretrained(folder)
    return theirs, folder


def layers_in_ram(model):
    return [part.name for part in model.placement.parts if part.detail == "experts"]


def test_plan_puts_attention_on_the_gpu_and_says_how_many_layers_experts_stay_in_ram(tmp_path):
    answer = plan(write_config(tmp_path, "qwen3-30b-a3b"), *SMALL_GPU, "--vram-budget", "8", "--json")
    (cpu, gpu), count = answer["devices"], answer["layers_with_experts_in_ram"]
    assert answer["fits"] and 28 <= count <= 38 and 7.6 * GIB < gpu["bytes"] <= 8 * GIB
    assert (cpu["holds"], gpu["holds"]) == (f"embedding, experts of {count} layers", "the rest of 48 layers, head")
    assert f"The experts of {count} of the 48 layers stay in RAM" in answer["notes"][0]
    assert f"Prompts of {answer['streams_from_tokens']:,} tokens or more stream" in answer["notes"][0]
    # The CPU reads 8 experts a layer at 40 GB/s, and the GPU the rest of 3 billion weights at 272.
    in_ram = count * 8 * 3 * 2048 * 768
    assert answer["floor_ms_per_token"] == pytest.approx(0.57 * (in_ram / 40e6 + (3.4e9 - in_ram) / 272e6), rel=0.05)


@pytest.mark.filterwarnings("ignore:The experts of")
def test_the_budget_holds_and_the_text_is_transformers_own(mixture, monkeypatch):
    (theirs, folder), fetched, fetch = mixture, [], Streamed.fetch
    monkeypatch.setattr(Streamed, "fetch", lambda matrix: fetched.append(fetch(matrix)))
    with unstall.load(folder, vram_budget="8MiB", **STANDING_IN) as model:
        assert 0 < len(layers_in_ram(model)) < LAYERS and model.placement.devices[1].total <= 8 * 2**20
        for prompt in ([5, 6, 7], [token % 300 for token in range(400)]):
            ids = prompt + model.generate(prompt, max_new_tokens=4, temperature=0, ignore_eos=True).token_ids
            assert oracle_logits(theirs, ids[:-1])[-4:].argmax(1).tolist() == ids[-4:]
            assert len(fetched) == (3 * len(layers_in_ram(model)) if len(prompt) > 3 else 0)


def test_n_cpu_moe_keeps_the_first_layers_experts_in_ram_and_a_step_is_charged_for_those_it_chooses(mixture):
    with pytest.warns(unstall.UnstallWarning, match="2 of the 6 layers stay in RAM, as asked"):
        model = unstall.load(mixture[1], n_cpu_moe=2, **STANDING_IN)
    assert layers_in_ram(model) == ["layers.0", "layers.1"] and not speed.side_by_side(model.placement)
    for tokens, experts in ((1, 3), (2, 16 * (1 - (13 / 16) ** 2)), (200, 16)):
        reads = [size for part, size in speed.bytes_read(model, tokens) if part.detail == "experts"]
        assert reads == pytest.approx([experts * EXPERT_BYTES] * 2, rel=5e-3)


def test_the_doctor_charges_a_transformers_batch_for_more_experts(mixture):
    for tokens in (1, 2):
        layer = list_weights(mixture[0], tokens)[1]
        assert layer.bytes - layer.read_bytes == 16 * (13 / 16) ** tokens * EXPERT_BYTES


def test_the_router_does_not_name_a_layers_encoding(mixture):
    with unstall.load(mixture[1], device="cpu", quantize="int8") as model:
        assert {part.encoding for part in model.placement.parts if part.name.startswith("layers.")} == {"int8"}


def test_a_mixture_too_large_is_refused_from_its_config_alone(tmp_path):
    folder = write_config(tmp_path, "qwen3-30b-a3b")
    edit_json(folder / "config.json", num_hidden_layers=96, num_experts=512, moe_intermediate_size=8192)
    with pytest.raises(CapacityError, match=r"This model needs .* as bfloat16.*but only .* is available"):
        unstall.load(folder, device="cpu")


def test_cpu_moe_says_when_it_can_do_nothing(mixture, folder):
    for source, why in ((mixture[1], "no GPU is in use"), (folder, "this model has no experts")):
        with pytest.warns(unstall.UnstallWarning, match=f"cpu_moe has no effect, as {why}"):
            unstall.load(source, device="cpu", cpu_moe=True).close()
        assert why in plan(source, "--gpus", "0", "-cmoe", "--json")["notes"][0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"n_cpu_moe": -1}, "n_cpu_moe must be a whole number of at least 0"),
        ({"n_cpu_moe": True}, "n_cpu_moe must be a whole number"),
        ({"cpu_moe": 20}, "cpu_moe must be True or False"),
        ({"cpu_moe": True, "tensor_parallel": 2}, "Choose one"),
    ],
)
def test_a_bad_value_is_refused_before_any_file_is_opened(keywords, message):
    with pytest.raises(ArgumentError, match=message):
        unstall.load("./nowhere", **keywords)
