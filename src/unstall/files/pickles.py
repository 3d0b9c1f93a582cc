"""PyTorch's `.bin` files, memory-mapped, without PyTorch.

Such a file is a pickle, which may name any function to call. No name is ever imported here: the few that describe
tensors are answered with inert stand-ins, and a file with any other is refused.
"""

import io
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from unstall.core.errors import CheckpointError, UnstallError
from unstall.files.mapped import FLOATS, MappedFile, MappedTensor

_MAX_PICKLE_BYTES = 2**24  # the description of the tensors, without their values
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Float": ("F32", 4),
    "Half": ("F16", 2),
    "BFloat16": ("BF16", 2),
    "Double": ("F64", 8),
    "Long": ("I64", 8),
    "Int": ("I32", 4),
    "Short": ("I16", 2),
    "Char": ("I8", 1),
    "Byte": ("U8", 1),
    "Bool": ("BOOL", 1),
}
_INTEGERS = {"I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "u1"}


class _Storage(NamedTuple):
    key: str
    kind: str
    item_bytes: int
    items: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Reader(pickle.Unpickler):
    def __init__(self, file: MappedFile, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.file = file
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor":
                return lambda storage, offset, shape, strides, *_: _Tensor(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.removesuffix("Storage") in _STORAGES:
                return _STORAGES[name.removesuffix("Storage")]
        raise _not_tensors(self.file, f"it asks for {f'{module}.{name}'!r}")

    def persistent_load(self, saved: Any) -> _Storage:
        _, (kind, item_bytes), key, _, items, *_ = saved
        if type(items) is not int or type(item_bytes) is not int:
            raise ValueError("a storage's size is not a count")
        return self.storages.setdefault(key, _Storage(key, kind, item_bytes, items))


def read_pickle(file: MappedFile) -> dict[str, MappedTensor]:
    with _parsing(file) as (state, spans):
        if not isinstance(state, dict):
            raise _not_tensors(file, f"it holds a {type(state).__name__}")
        tensors = {}
        for name, tensor in state.items():
            if not isinstance(name, str) or not isinstance(tensor, _Tensor):
                raise _not_tensors(file, f"{name!r} is a {type(tensor).__name__}")
            span = _span(name, tensor, spans)
            tensors[name] = MappedTensor(file, name, tensor.storage.kind, tensor.shape, span, tensor.strides)
        return tensors


def read_vector(file: MappedFile, length: int) -> np.ndarray:
    """From a file that holds one tensor, of integers or floats, as float64."""
    with _parsing(file) as (tensor, spans):
        if not isinstance(tensor, _Tensor) or tuple(tensor.shape) != (length,):
            held = f"a tensor of shape {tensor.shape!r:.80}" if isinstance(tensor, _Tensor) else "something else"
            raise CheckpointError(f"{file.path} should hold one tensor of {length:,} numbers, but holds {held}.")
        dtype = np.dtype({**FLOATS, **_INTEGERS}[tensor.storage.kind])
        first, last = _span("the tensor", tensor, spans)
        window = np.frombuffer(file.memory, np.uint8, last - first, first)
        return np.ndarray((length,), dtype, window, strides=(tensor.strides[0] * dtype.itemsize,)).astype(np.float64)


def _span(name: str, tensor: _Tensor, spans: dict[str, tuple[int, int]]) -> tuple[int, int]:
    start, stop = spans[tensor.storage.key]
    first = start + int(tensor.offset) * tensor.storage.item_bytes
    reach = sum((int(n) - 1) * int(stride) for n, stride in zip(tensor.shape, tensor.strides, strict=True)) + 1
    last = first + max(reach, 0) * tensor.storage.item_bytes
    if first < start or last > stop:
        raise ValueError(f"{name!r} lies outside its storage")
    return first, last


@contextmanager
def _parsing(file: MappedFile) -> Iterator[tuple[Any, dict[str, tuple[int, int]]]]:
    try:
        yield _read_zip(file) if file.memory[:2] == b"PK" else _read_legacy(file)
    except UnstallError:
        raise
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        raise file.damaged(f"it is not a whole PyTorch file ({error})") from error


def _not_tensors(file: MappedFile, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{file.path} is a pickle that holds more than tensors ({reason}), so it was refused and none of it was run. "
        "Use a safetensors copy of the model."
    )


def _unpickle(file: MappedFile, stream: io.BytesIO) -> tuple[Any, dict[str, _Storage]]:
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode.name.endswith("PUT") and int(argument or 0) > count:  # the unpickler would allocate that many slots
            raise ValueError("a reference is out of range")
        if opcode.name.startswith("EXT"):  # these reach objects without asking `find_class`
            raise _not_tensors(file, "it uses an extension code")
    stream.seek(start)
    reader = _Reader(file, stream)
    return reader.load(), reader.storages


def _read_zip(file: MappedFile) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Since PyTorch 1.6: an uncompressed archive of one pickle and a member for each storage."""
    members = {}
    with zipfile.ZipFile(file.path) as archive, file.path.open("rb") as raw:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its members are compressed")
            raw.seek(member.header_offset + 26)  # not through the mapping, which would make pages resident
            start = member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
            members[member.filename.partition("/")[2]] = (start, start + member.file_size)
    if "byteorder" in members and file.memory[slice(*members["byteorder"])] != b"little":
        raise ValueError("it is big-endian")
    start, stop = members["data.pkl"]
    state, storages = _unpickle(file, io.BytesIO(file.memory[start : min(stop, start + _MAX_PICKLE_BYTES)]))
    return state, {key: members[f"data/{key}"] for key in storages}


def _read_legacy(file: MappedFile) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Before that: five pickles, then each storage behind an 8-byte count."""
    stream = io.BytesIO(file.memory[:_MAX_PICKLE_BYTES])
    if _unpickle(file, stream)[0] != _LEGACY_MAGIC:
        raise _not_tensors(file, "PyTorch did not write it")
    _version, _system, (state, storages), (order, _) = (_unpickle(file, stream) for _ in range(4))
    spans, position = {}, stream.tell()
    for key in order:
        start = position + 8
        position = start + storages[key].items * storages[key].item_bytes
        spans[key] = (start, position)
    return state, spans
