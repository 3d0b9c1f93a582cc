"""PowerInfer's counts of how often each neuron fired: `activation/activation_<layer>.pt` beside the model's file."""

import posixpath
import re

import numpy as np

from unstall.core.errors import CheckpointError, UnstallError, warn
from unstall.files.tensor_file import TensorFile
from unstall.formats.gguf.config import is_sparse
from unstall.formats.gguf.parts import Gguf
from unstall.ir.spec import ModelSpec


def statistics_files(model: Gguf) -> dict[int, str]:
    """By layer number, and never by the order of their names, in which 10 comes before 2."""
    files, folder = model.files, posixpath.join(posixpath.dirname(model.parts[0]), "activation")
    if is_sparse(model):
        files.complete()
    names = files.names() | {f"{folder}/{path.name}" for path in (files.folder / folder).glob("*.pt")}
    pattern = re.compile(rf"{re.escape(folder)}/activation_(\d{{1,9}})\.pt")
    return {int(match[1]): match[0] for match in map(pattern.fullmatch, sorted(names)) if match}


def neuron_counts(model: Gguf, spec: ModelSpec) -> list[np.ndarray] | None:
    """They change only the speed, so bad ones cost a warning and not the load."""
    if not (names := statistics_files(model)):
        return None
    from unstall.files.pickles import read_vector

    try:
        if sorted(names) != list(range(len(spec.layers))):
            raise CheckpointError(
                f"They are {len(names)} files for layers {min(names)} to {max(names)}, "
                f"and the model has layers 0 to {len(spec.layers) - 1}."
            )
        counts = []
        for path, layer in zip(model.files.fetch([names[i] for i in sorted(names)]), spec.layers, strict=True):
            counts.append(read_vector(TensorFile(path), layer.neurons))
            if not np.isfinite(counts[-1]).all() or counts[-1].min() < 0:
                raise CheckpointError(f"{path} holds numbers that are not counts.")
        return counts
    except UnstallError as error:
        warn(
            f"The activation statistics beside {model.name} were not used, so its neurons cannot be placed by how "
            f"often they fire. {error} Put the model's own activation folder beside it."
        )
        return None
