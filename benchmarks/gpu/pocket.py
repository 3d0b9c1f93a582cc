"""A trained checkpoint in one file of a given size, for a machine to which little can be carried.

Rounding makes the model worse, but keeps what random weights lack: outliers, attention sinks and sharp predictions.
Every engine and the reference then run the same unpacked copy.
"""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.cpu.prepare import CHECKPOINT_FILES
from benchmarks.cpu.quality import texts

_WEIGHTS = "model.safetensors"
_FINEST, _COARSEST = 0.02, 2.0  # steps, in units of a row's deviation
_SAMPLED = 2**22  # values, from which the size at a step is estimated


def pack(checkpoint: Path, file: Path, most_bytes: int | None) -> None:
    """With no limit, nothing is rounded."""
    with zipfile.ZipFile(file, "w") as archive:
        for name in CHECKPOINT_FILES:
            if name != _WEIGHTS and (checkpoint / name).exists():
                archive.write(checkpoint / name, name, zipfile.ZIP_LZMA)
        if most_bytes is None:
            archive.write(checkpoint / _WEIGHTS, _WEIGHTS)
            return
        arrays, matrices = _levelled(checkpoint)
        stream = io.BytesIO()
        np.savez_compressed(stream, **arrays)
        archive.writestr("arrays.npz", stream.getvalue())
        step = _finest_step(matrices, most_bytes - sum(entry.compress_size + 256 for entry in archive.infolist()))
        archive.writestr("step", repr(step))
        for name, values in matrices.items():
            archive.writestr(f"codes/{name}", _coded(values, step))


def unpack(file: Path, folder: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        archive.extractall(folder, set(CHECKPOINT_FILES) & set(archive.namelist()))
        if _WEIGHTS in archive.namelist():
            return
        weights, step = dict(np.load(io.BytesIO(archive.read("arrays.npz")))), float(archive.read("step"))
        for name in [entry.removeprefix("codes/") for entry in archive.namelist() if entry.startswith("codes/")]:
            rows, columns = weights.pop(f"{name}.rows"), weights.pop(f"{name}.columns")
            codes = np.frombuffer(zlib.decompress(archive.read(f"codes/{name}")), np.int8)
            weights[name] = codes.reshape(len(rows), -1) * (step * rows) * columns
    tensors = {name: torch.from_numpy(values).bfloat16() for name, values in weights.items()}
    save_file(tensors, folder / _WEIGHTS, {"format": "pt"})


def _levelled(checkpoint: Path) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The vectors and scales, and each matrix over its scales. Columns that meet large inputs get finer steps."""
    arrays, matrices, inputs = {}, {}, _input_sizes(checkpoint)
    for name, tensor in load_file(checkpoint / _WEIGHTS).items():
        if tensor.ndim == 1:
            arrays[name] = tensor.float().numpy()
            continue
        sizes = inputs.get(name, inputs["lm_head.weight"])  # the embedding is the head too
        columns = (sizes.median() / sizes).clamp(1 / 20, 4) ** 0.7
        values = tensor.float() / columns
        rows = torch.maximum(values.std(1, keepdim=True), values.abs().amax(1, keepdim=True) / 40).clamp(min=1e-20)
        arrays |= {f"{name}.rows": rows.numpy(), f"{name}.columns": columns.numpy()}
        matrices[name] = (values / rows).numpy()
    return arrays, matrices


def _input_sizes(checkpoint: Path) -> dict[str, torch.Tensor]:
    """The root mean square of each column's input, for each matrix."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, sizes = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), {}
    names = {module: f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}

    def measure(module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        sizes[names[module]] = inputs[0][0].square().mean(0).sqrt().clamp(min=1e-20)

    for module in names:
        module.register_forward_pre_hook(measure)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    ids = [token for text in texts().values() for token in tokenizer.encode(text)[:256]]
    with torch.no_grad():
        model(torch.tensor([ids]))
    return sizes


def _finest_step(matrices: Mapping[str, np.ndarray], room: int) -> float:
    total = sum(values.size for values in matrices.values())
    sample = np.concatenate([values[:: -(-total // _SAMPLED)].ravel() for values in matrices.values()])

    def fits(step: float) -> bool:
        return 1.01 * len(_coded(sample, step)) * total / len(sample) + 256 * len(matrices) <= room

    fine, coarse = _FINEST, _COARSEST
    if not fits(coarse):
        raise ValueError("The trained weights cannot be made that small. Raise --mebibytes.")
    for _ in range(12):
        middle = (fine * coarse) ** 0.5
        fine, coarse = (fine, middle) if fits(middle) else (middle, coarse)
    return coarse


def _coded(values: np.ndarray, step: float) -> bytes:
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # the codes have no repeats worth looking for
    return coder.compress(np.rint(values / step).clip(-127, 127).astype(np.int8)) + coder.flush()
