"""Each quantised safetensors format, as its own package writes it: KL divergence and bytes held, on each back end.

The reference is transformers in float32, with the weights as that package decodes them. It needs the packages:
`pip install --group quantisers`. A format is written once, and kept in the output folder with its reference.
"""

import argparse
import os
import shutil
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import transformers

import unstall
from benchmarks.cpu.quality import mean_divergence, texts
from benchmarks.quantisers import WRITERS
from benchmarks.report import ROOT, TARGET_COLUMNS, Report, table, target
from unstall.core.errors import UnstallWarning
from unstall.files.shards import open_shards
from unstall.formats.opening import open_checkpoint
from unstall.ir.encodings import Blocks
from unstall.load_options import LoadOptions

MOST_DIVERGENCE, MOST_BYTES = 0.02, 1.2
_REFERENCE = "reference.npy"
_FEW_TOKENS = 1024


def cut_down(source: str, layers: int, folder: Path) -> str:
    """The first layers, and few enough tokens that Triton's interpreter does not spend its time on the head."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=layers)
    model.resize_token_embeddings(_FEW_TOKENS)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def write(name: str, source: str, ids: list[int], folder: Path) -> None:
    def original(dtype: torch.dtype) -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    decoded = WRITERS[name][1](original(torch.bfloat16), folder)
    reference = original(torch.float32)
    for module, weight in decoded.items():
        reference.get_submodule(module).weight.copy_(weight)
    np.save(folder / _REFERENCE, reference(torch.tensor([ids])).logits[0].numpy())


def measure(folder: Path, ids: list[int], **options: object) -> tuple[float, float]:
    """The divergence, and the layers' bytes over the file's. The embedding, which stays floats, would flatter that."""
    checkpoint = open_checkpoint(folder, LoadOptions())
    packed = [name for name, encoding in checkpoint.stored.items() if isinstance(encoding, Blocks)]
    assert len(packed) == 7 * len(checkpoint.spec.layers), f"only {len(packed)} matrices keep their codes"
    with unstall.load(folder, context=len(ids) + 1, **options) as model:
        logits = model.logits(ids)
        held = sum(part.bytes for part in model.placement.parts if part.name.startswith("layers."))
    stored = sum(one.nbytes for name, one in open_shards([folder / "model.safetensors"]).items() if ".layers." in name)
    return mean_divergence(np.load(folder / _REFERENCE), logits), held / stored


def back_ends(names: list[str]) -> Iterator[tuple[str, dict[str, object]]]:
    if "native" in names:
        yield "native", {"backend": "native"}
    if "torch" in names:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        yield "Triton's interpreter" if is_interpreted else f"torch on {device}", {"backend": "torch", "device": device}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--layers", type=int, help=f"only the first so many, and the first {_FEW_TOKENS} tokens")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--backends", nargs="*", choices=("native", "torch"), default=["native", "torch"])
    parser.add_argument("--output", type=Path, default=ROOT / "results/prequantised")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", UnstallWarning)  # such as of a matrix that is decoded
    report = Report(arguments.output, torch.get_num_threads(), turns=1)
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(texts()["prose"]).input_ids[: arguments.tokens]
    source, home = arguments.model, arguments.output / f"{Path(arguments.model).name}-{arguments.layers or 'all'}"
    if arguments.layers:
        source, ids = cut_down(source, arguments.layers, home / "original"), [token % _FEW_TOKENS for token in ids]

    engines, rows, found = dict(back_ends(arguments.backends)), [], []
    for name in arguments.formats:
        folder = home / f"{name}-{len(ids)}"
        if not (folder / _REFERENCE).exists():
            write(name, source, ids, folder)
        results = [measure(folder, ids, **options) for options in engines.values()]
        figures = [text for divergence, held in results for text in (f"{divergence:.4f}", f"{held:.2f}")]
        package = WRITERS[name][0]
        rows.append([name, f"{package} {version(package)}", *figures])
        found += results
        print(*rows[-1], flush=True)
    divergence, held = np.max(found, axis=0) if found else (None, None)
    targets = [
        target("The largest KL divergence", divergence, MOST_DIVERGENCE, at_most=True, form="{:.4f}"),
        target("The most bytes held, over the file's", held, MOST_BYTES, at_most=True),
    ]
    columns = [f"{figure}, {engine}" for engine in engines for figure in ("KL", "Bytes over file")]
    report.section(
        "Quantised safetensors files", table(["Format", "Writer", *columns], rows), table(TARGET_COLUMNS, targets)
    )


if __name__ == "__main__":
    main()
