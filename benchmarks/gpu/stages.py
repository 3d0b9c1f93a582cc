"""Every job and its targets. The stages that show the most for their time come first."""

from benchmarks.gpu.jobs import Job, Setting, Stage, Target
from benchmarks.gpu.rounding import IMPORTED

SEPARATE_NORMS, INT8_PREFILL = {"UNSTALL_FOLD_NORMS": "0"}, {"UNSTALL_INT8_PREFILL": "1"}
SHARES = {"bfloat16": 0.92, "int8": 0.82, "int4": 0.65}  # of the bandwidth, for an 8B on an H100
DENSE, EXPERTS = "Llama-8B", "Qwen3-30B-A3B"
_AHEAD = Target("Prefill over llama.cpp", 1), Target("Decode over llama.cpp", 1)
_BOTH_CACHES = ("auto", "int8")

# In nats. The first is for the very values that transformers has, so that only the arithmetic differs.
_ARITHMETIC_KL, _EIGHT_BIT_KL, _FOUR_BIT_KL = 0.005, 0.03, 0.3


def stages_for(setting: Setting) -> dict[str, Stage]:
    whole = [(DENSE, kind) for kind in ("BF16", "Q8_0", "Q4_0", "Q4_K_M")] + [(EXPERTS, "Q4_K_M")]
    split = [(DENSE, "Q4_K_M", "split"), (EXPERTS, "Q4_K_M", "experts in RAM")]
    host = [(DENSE, "Q4_0"), (DENSE, "Q8_0"), (EXPERTS, "Q4_K_M")]
    return {
        "prepare": Stage([Job("the kit", "kit.pack")]),
        "setup": Stage([Job("unpacking and the core", "kit.set_up")]),
        "guest": Stage(_guest()),
        "trained": Stage(_trained(), side_by_side=True),
        "8B": Stage(_eight_billion()),
        "start": Stage([_start(model) for model in ("trained", DENSE)]),
        "kernels": Stage([_tests("kernels")]),
        "tests": Stage([_tests("graphs, splits and ranks"), _tests("memory")]),
        "llama-build": Stage([Job("building llama.cpp", "kit.build_llama")]),
        "llama": Stage([_against_llama(*file, "whole") for file in whole]),
        "split": Stage([_against_llama(*each) for each in split]),
        "long": Stage(_long(setting)),
        "offline": Stage([Job(f"offline, {kind}", "llama.offline", (DENSE, kind)) for kind in ("BF16", "Q4_K_M")]),
        "host": Stage([_against_llama(*file, "host") for file in host]),
        "families": Stage([_tests("families and formats")]),
        "encodings": Stage(_encodings(setting)),
        "tiles": Stage(_tiles(setting)),
        "Llama-7B": Stage([_shape("Llama-7B", Target("Over compiled transformers", 1.15))]),
        "StarCoder-15B": Stage([_shape("StarCoder-15B", Target("int8 over bfloat16", 1.5))]),
        **{name: Stage([_shape(name)]) for name in ("Falcon-7B", "Replit-3B", "Llama-1B")},
    }


def _never(column: str) -> Target:
    return Target(column, 0, at_most=True, form="{:.0f}", fails=True)


def _divergences(limit: float) -> tuple[Target, ...]:
    return tuple(Target(f"KL, {part}", limit, True, "{:.4f}", fails=True) for part in ("reading", "replying"))


def _guest() -> list[Job]:
    small = Target("GiB after loading", 2, at_most=True, form="{:.2f}")
    return [
        Job("memory", "guest.memory", targets=(small, _never("Replies that changed"))),
        Job("beside a thread that trains", "guest.beside_training", targets=(_never("Its errors"),)),
    ]


def _trained() -> list[Job]:
    def job(weights: str, limit: float, *more: Target, label: str = "", cache: str = "auto", **variables: str) -> Job:
        name = ", ".join(filter(None, ("trained", weights, label)))
        return Job(name, "trained.compare", (weights, cache), (*more, *_divergences(limit)), variables)

    perplexity = Target("Perplexity's difference", 0.005, at_most=True, form="{:.2%}", fails=True)
    rounded = {"int8": _EIGHT_BIT_KL, "int4": _FOUR_BIT_KL}
    return [
        *(job(dtype, _ARITHMETIC_KL, perplexity) for dtype in ("bfloat16", "float16")),
        job("bfloat16", _ARITHMETIC_KL, perplexity, label="separate norms", **SEPARATE_NORMS),
        job("bfloat16", _EIGHT_BIT_KL, label="8-bit cache", cache="int8"),
        *(job(name, limit) for name, limit in rounded.items()),
        *(
            job(name, limit, label="8-bit prefill", **INT8_PREFILL)
            for name, limit in (rounded | {"q4_0": _EIGHT_BIT_KL}).items()
        ),
        *(job(name, _ARITHMETIC_KL) for name in IMPORTED),
    ]


def _eight_billion() -> list[Job]:
    """One switch changes only short steps and the other only long ones, so one load times both."""
    usual = [
        Job(f"8B, {name}", "shapes.alone", (DENSE, name), (Target("Of bandwidth", share, form="{:.0%}"),))
        for name, share in SHARES.items()
    ]
    both = SEPARATE_NORMS | INT8_PREFILL
    switched = [Job(f"8B, {name}, switched", "shapes.alone", (DENSE, name), variables=both) for name in SHARES]
    return usual + switched


def _start(model: str) -> Job:
    limits = {"Cold, seconds": 30, "Warm, seconds": 10}
    targets = tuple(Target(column, seconds, at_most=True, form="{:.1f}") for column, seconds in limits.items())
    return Job(f"first text, {model}", "guest.first_text", (model,), targets)


def _tests(suite: str) -> Job:
    return Job(f"tests of {suite}", "suites.run", (suite,), (_never("Failed"),))


def _against_llama(model: str, kind: str, way: str) -> Job:
    return Job(f"{model}, {kind}, {way}", "llama.compare", (model, kind, way), _AHEAD)


def _long(setting: Setting) -> list[Job]:
    context, limits = setting.sizes.long_context, _divergences(_EIGHT_BIT_KL)
    return [
        *(
            Job(f"long, trained, {cache} cache", "trained.compare", ("bfloat16", cache, context), limits)
            for cache in _BOTH_CACHES
        ),
        *(Job(f"long, {cache} cache", "llama.long", (DENSE, "Q4_K_M", cache)) for cache in _BOTH_CACHES),
    ]


def _encodings(setting: Setting) -> list[Job]:
    names = ["bfloat16", "int8", "int4", *(name for name in IMPORTED if not name.endswith(("_g32", "_g64")))]
    names = ["q4_0"] if setting.toy else [*names, "nf4_g64"]  # the interpreter is slow
    return [Job(f"matmuls, {name}", "tiles.matmuls", (name,), needs_kernels=True) for name in names]


def _tiles(setting: Setting) -> list[Job]:
    matmuls = ["int4"] if setting.toy else ["bfloat16", "int8", "int4", "q4_k", "q8_0"]
    sweeps = [*(("matmul", name) for name in matmuls), ("attention", "bfloat16"), ("experts", "q4_0")]
    return [Job(f"tiles, {', '.join(sweep)}", "tiles.sweep", sweep, needs_kernels=True) for sweep in sweeps]


def _shape(name: str, *targets: Target) -> Job:
    return Job(f"{name} against transformers", "shapes.against_transformers", (name,), targets)
