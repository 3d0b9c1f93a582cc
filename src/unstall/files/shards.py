"""Which files hold a checkpoint's tensors, and opening them."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from unstall.core.errors import CheckpointError
from unstall.files.folder import Files
from unstall.files.safetensors import read_safetensors
from unstall.files.tensor_file import StoredTensor, TensorFile

_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_AUTO_GPTQ_FILES = (f"gptq_model-{bits}bit-{group}g.safetensors" for bits in (4, 8) for group in (128, 64, 32, -1))
WEIGHT_FILES = (*_USUAL_FILES, *_AUTO_GPTQ_FILES)
_SHARD = re.compile(r"(model|pytorch_model)-\d+-of-\d+\.(safetensors|bin)")


def shard_names(files: Files, is_unwanted: Callable[[str], bool] = lambda tensor: False) -> list[str]:
    """Without those that hold only unwanted tensors. Downloads the index at most."""
    # Any of them holds the same weights, so one that needs no download wins.
    name = next(filter(files.is_local, WEIGHT_FILES), None) or files.first(WEIGHT_FILES)
    if name is None:
        raise _no_weights(files)
    if not name.endswith(".json"):
        return [name]
    index = (files.json(name) or {}).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(shard, str) for shard in index.values()):
        raise CheckpointError(f"{name} of {files.name} has no valid weight_map. Download it again.")
    shards = sorted({shard for tensor, shard in index.items() if not is_unwanted(tensor)})
    for shard in shards:
        if PurePosixPath(shard).is_absolute() or ".." in shard or re.search(r"[\\:\0]", shard):
            raise CheckpointError(f"{name} of {files.name} names {shard!r}, which is outside the checkpoint.")
    return shards


def open_shards(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in paths:
        file = TensorFile(path)
        if path.suffix == ".safetensors":
            tensors.update(read_safetensors(file))
        else:
            from unstall.files.pickles import read_pickle

            tensors.update(read_pickle(file))
    return tensors


def versions(tensors: Mapping[str, StoredTensor]) -> list[tuple[object, ...]]:
    """Of the files that these tensors are read from, whatever has happened at their paths since."""
    return sorted({tensor.file.version for tensor in tensors.values()})


def _no_weights(files: Files) -> Exception:
    names = sorted(files.names())
    if shards := [name for name in names if _SHARD.fullmatch(name)]:
        index = WEIGHT_FILES[1] if shards[0].endswith(".safetensors") else WEIGHT_FILES[3]
        return CheckpointError(f"{files.name} has shards but not their index, {index}. Download or copy it too.")
    return CheckpointError(
        f"{files.name} has no weights: none of {', '.join(_USUAL_FILES)} is there. "
        "Download them, or save the model with save_pretrained."
    )
