"""Peak memory to load gpt-oss-20b's shape in MXFP4 and generate from it, over the size of its file.

The weights are random. It needs 14 GB of disk, which it gives back, and 15 GB of memory.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.cpu.worker import peak_memory
from benchmarks.report import ROOT, TARGET_COLUMNS, Report, table, target

CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "quantization_config": {"quant_method": "mxfp4"},
}
PROMPT_TOKENS, NEW_TOKENS = 512, 32
TARGET = 1.15

_POOL = 2**24 + 1  # values, which are repeated. No row's length divides it, so that rows differ


def tensors(config: dict) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Under their published names."""
    width, neurons, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    linear = {"q_proj": (queries, width), "k_proj": (keys, width), "v_proj": (keys, width), "o_proj": (width, queries)}
    linear = {f"self_attn.{name}": shape for name, shape in linear.items()} | {"mlp.router": (experts, width)}
    layer: dict[str, tuple[int, ...]] = {"self_attn.sinks": (config["num_attention_heads"],)}
    layer |= {f"{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}
    for name, shape in linear.items():
        layer |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name, (rows, columns) in {"gate_up": (2 * neurons, width), "down": (width, neurons)}.items():
        scales = (experts, rows, columns // 32)
        halves = {"blocks": (*scales, 16), "scales": scales, "bias": scales[:2]}
        layer |= {f"mlp.experts.{name}_proj_{half}": shape for half, shape in halves.items()}
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())
    yield from ((f"{name}.weight", (config["vocab_size"], width)) for name in ("model.embed_tokens", "lm_head"))
    yield "model.norm.weight", (width,)


def write(folder: Path, config: dict) -> int:
    """Returns the size of the weights' file, which is never in memory."""
    random = np.random.default_rng(0)
    pools = {
        "_blocks": random.integers(0, 256, _POOL, np.uint8),
        "_scales": random.integers(118, 121, _POOL, np.uint8),  # values then have a deviation of about 0.02
        "norm.weight": np.ones(config["hidden_size"], ml_dtypes.bfloat16),
        "": (0.02 * random.standard_normal(_POOL, np.float32)).astype(ml_dtypes.bfloat16),
    }
    header, runs, size = {}, [], 0
    for name, shape in tensors(config):
        pool = next(pool for ending, pool in pools.items() if name.endswith(ending))
        start, size = size, size + math.prod(shape) * pool.itemsize
        header[name] = {"dtype": "U8" if pool.itemsize == 1 else "BF16", "shape": shape, "data_offsets": [start, size]}
        runs.append((pool.view(np.uint8), size - start))
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for pool, count in runs:
            file.writelines(pool[: count - done].data for done in range(0, count, len(pool)))
        return file.tell()


def load_and_generate(folder: str, threads: int) -> None:
    """Runs in a process of its own."""
    import unstall

    start = time.perf_counter()
    with unstall.load(folder, device="cpu", threads=threads) as model:
        seconds = time.perf_counter() - start
        vocabulary = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
        prompt = np.random.default_rng(0).integers(0, vocabulary, PROMPT_TOKENS).tolist()
        reply = model.generate(prompt, max_new_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    assert len(reply.logprobs) == NEW_TOKENS and all(math.isfinite(each.logprob) for each in reply.logprobs)
    print(json.dumps({"peak": peak_memory(os.getpid()), "seconds": seconds}))


def measure(config: dict, threads: int, parent: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        size = write(Path(folder), config)
        code = f"from benchmarks.gpt_oss import load_and_generate; load_and_generate({folder!r}, {threads})"
        uncached = os.environ | {"UNSTALL_CACHE_LIMIT": "0"}  # with few layers, a copy would be left in the cache
        ran = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=uncached, stdout=subprocess.PIPE, check=True)
    return {"file": size, **json.loads(ran.stdout)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=CONFIG["num_hidden_layers"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", type=Path, default=ROOT / "results/gpt-oss", help="also holds the file meanwhile")
    arguments = parser.parse_args()
    report = Report(arguments.output, arguments.threads, turns=1)
    found = measure(CONFIG | {"num_hidden_layers": arguments.layers}, arguments.threads, arguments.output)
    ratio = found["peak"] / found["file"]
    row = [arguments.layers, *(f"{found[key] / 2**30:.2f}" for key in ("file", "peak")), f"{ratio:.3f}"]
    report.section(
        "gpt-oss-20b's shape in MXFP4",
        table(["Layers", "File, GiB", "Peak memory, GiB", "Peak over file"], [row]),
        f"It loaded in {found['seconds']:.0f} seconds.",
        table(TARGET_COLUMNS, [target("Peak memory over the file's size", ratio, TARGET, at_most=True)]),
    )


if __name__ == "__main__":
    main()
