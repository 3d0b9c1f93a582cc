"""Who is compared with whom, and what is expected of us."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.cpu.bench import INT4, Q4_0, Contender
from benchmarks.cpu.prepare import IMATRIX, MODELS

BFLOAT16, INT8 = Contender("unstall", "bfloat16"), Contender("unstall", "int8")
BF16, Q8_0, Q4_K_M = (Contender("llama.cpp", precision) for precision in ("BF16", "Q8_0", "Q4_K_M"))
TRANSFORMERS, FLOAT32, BNB8, NF4 = (Contender("transformers", p) for p in ("bfloat16", "float32", "8-bit", "NF4"))

# Each of ours with the peers of its width, in the order in which they run and are shown. float32 is there because it
# is transformers' fastest on a processor with no BF16 instructions.
WIDTHS = {
    BFLOAT16: [BF16, TRANSFORMERS, FLOAT32],
    INT8: [Q8_0, *(Contender(engine, "int8") for engine in ("openvino", "onnx", "ctranslate2")), BNB8],
    INT4: [Q4_0, Q4_K_M, *(Contender(engine, "int4") for engine in ("openvino", "onnx")), NF4],
}
# Most files that people download were made with an importance matrix. It changes their quality, and not their speed.
WITH_IMATRIX = [Contender("llama.cpp", peer.precision + IMATRIX) for peer in (Q4_0, Q4_K_M)]
TORCH_INT4 = Contender("unstall", "int4-torch")  # the codes that a GPU gets, run here by the plain ops
UNTIMED = [TORCH_INT4, *WITH_IMATRIX]
EVERYONE = [*(contender for ours, peers in WIDTHS.items() for contender in (ours, *peers)), *UNTIMED]

# These take minutes a turn or many GB each, so they run only with --everything.
COSTLY = {
    "135M": set(),
    "1.7B": {BFLOAT16, BF16, TRANSFORMERS, FLOAT32, BNB8, NF4, TORCH_INT4},
    "Granite": {TORCH_INT4},
}

COSTLY_PREFILL = {"135M": set(), "1.7B": {Q8_0, Q4_K_M}}

# Without --everything, a peer that we have only to beat gets one turn at a job if that turn was both slow and lost by
# more than a machine's drift could explain.
SLOW_SECONDS, FAR_BEHIND = 3.0, 1.5

BANDWIDTH_SHARE = {"135M": 0.70, "1.7B": 0.85}


@dataclass(frozen=True)
class Pair:
    """The least ratios of `ours` to `theirs` that are wanted; for `divergence`, the greatest."""

    ours: Contender
    theirs: Contender
    prefill: float | None = None
    decode: float | None = None
    divergence: float | None = None


def everyone(model: str) -> list[Contender]:
    return EVERYONE if model in MODELS else [INT8, Q8_0, INT4, Q4_0, Q4_K_M, *UNTIMED]


def far_behind(pairs: list[Pair], job: str, tokens: int, peer: object, speeds: Mapping[object, list[float]]) -> bool:
    rivalries = [pair for pair in pairs if pair.theirs == peer]
    if not rivalries or peer in WIDTHS or tokens / speeds[peer][0] < SLOW_SECONDS:
        return False
    return all(
        getattr(pair, job) in (None, 1) and speeds.get(pair.ours, [0])[0] > FAR_BEHIND * speeds[peer][0]
        for pair in rivalries
    )


def pairs(stage: str, model: str) -> list[Pair]:
    small = model == "135M"
    if stage == "precisions" and small:
        return [Pair(BFLOAT16, TRANSFORMERS, decode=4), Pair(INT8, BFLOAT16, decode=1.4), Pair(INT4, INT8, decode=1.25)]
    if stage == "llama" and small:
        return [Pair(BFLOAT16, BF16, 1.3, 1.25), Pair(INT8, Q8_0, 2.5, 1.4), Pair(INT4, Q4_0, 2.5, 1.8)]
    if stage == "llama":
        return [Pair(INT4, Q4_0, 2.2, 1.2)]
    if stage == "peers":
        covered = {pair.theirs for pair in pairs("llama", model)}
        return [Pair(ours, peer, 1, 1) for ours, peers in WIDTHS.items() for peer in peers if peer not in covered]
    if stage == "quality":
        return [
            Pair(INT8, Q8_0, divergence=1.25 if small else None),
            Pair(INT4, Q4_0, divergence={"135M": 0.5, "Granite": 0.6}.get(model)),
            Pair(INT4, Q4_K_M),
            Pair(TORCH_INT4, INT4, divergence=1.15 if small else None),
            *(Pair(INT4, peer) for peer in WITH_IMATRIX),
        ]
    return []
