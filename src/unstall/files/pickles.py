"""PyTorch's `.bin` files, read without PyTorch.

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
from unstall.files.tensor_file import FLOATS, StoredTensor, TensorFile, elements_spanned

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
    def __init__(self, file: TensorFile, stream: io.BytesIO) -> None:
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


def read_pickle(file: TensorFile) -> dict[str, StoredTensor]:
    with _parsing(file) as (state, spans):
        if not isinstance(state, dict):
            raise _not_tensors(file, f"it holds a {type(state).__name__}")
        tensors = {}
        for name, tensor in state.items():
            if not isinstance(name, str) or not isinstance(tensor, _Tensor):
                raise _not_tensors(file, f"{name!r} is a {type(tensor).__name__}")
            span = _span(name, tensor, spans)
            tensors[name] = StoredTensor(file, name, tensor.storage.kind, tensor.shape, span, tensor.strides)
        return tensors


def read_vector(file: TensorFile, length: int) -> np.ndarray:
    """From a file that holds one tensor, of integers or floats, as float64."""
    with _parsing(file) as (tensor, spans):
        if not isinstance(tensor, _Tensor) or tuple(tensor.shape) != (length,):
            held = f"a tensor of shape {tensor.shape!r:.80}" if isinstance(tensor, _Tensor) else "something else"
            raise CheckpointError(f"{file.path} should hold one tensor of {length:,} numbers, but holds {held}.")
        dtype = np.dtype({**FLOATS, **_INTEGERS}[tensor.storage.kind])
        first, last = _span("the tensor", tensor, spans)
        window = file.read(first, last)
        return np.ndarray((length,), dtype, window, strides=(tensor.strides[0] * dtype.itemsize,)).astype(np.float64)


def _span(name: str, tensor: _Tensor, spans: dict[str, tuple[int, int]]) -> tuple[int, int]:
    start, stop = spans[tensor.storage.key]
    first = start + int(tensor.offset) * tensor.storage.item_bytes
    last = first + elements_spanned(tensor.shape, tensor.strides) * tensor.storage.item_bytes
    if first < start or last > stop:
        raise ValueError(f"{name!r} lies outside its storage")
    return first, last


@contextmanager
def _parsing(file: TensorFile) -> Iterator[tuple[Any, dict[str, tuple[int, int]]]]:
    try:
        yield _read_zip(file) if file.read_bytes(0, 2) == b"PK" else _read_legacy(file)
    except UnstallError:
        raise
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        raise file.damaged(f"it is not a whole PyTorch file ({error})") from error


def _not_tensors(file: TensorFile, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{file.path} is a pickle that holds more than tensors ({reason}), so it was refused and none of it was run. "
        "Use a safetensors copy of the model."
    )


def _unpickle(file: TensorFile, stream: io.BytesIO) -> tuple[Any, dict[str, _Storage]]:
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode.name.endswith("PUT") and int(argument or 0) > count:  # the unpickler would allocate that many slots
            raise ValueError("a reference is out of range")
        if opcode.name.startswith("EXT"):  # these reach objects without asking `find_class`
            raise _not_tensors(file, "it uses an extension code")
    stream.seek(start)
    reader = _Reader(file, stream)
    return reader.load(), reader.storages


def _read_zip(file: TensorFile) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Since PyTorch 1.6: an uncompressed archive of one pickle and a member for each storage."""
    members = {}
    with zipfile.ZipFile(file.stream) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its members are compressed")
            # A member's header ends with the lengths of the name and the extra field that come before its bytes.
            header_end = member.header_offset + 30
            start = header_end + sum(struct.unpack("<HH", file.read_bytes(header_end - 4, header_end)))
            members[member.filename.partition("/")[2]] = (start, start + member.file_size)
    if "byteorder" in members and file.read_bytes(*members["byteorder"]) != b"little":
        raise ValueError("it is big-endian")
    start, stop = members["data.pkl"]
    state, storages = _unpickle(file, io.BytesIO(file.read_bytes(start, min(stop, start + _MAX_PICKLE_BYTES))))
    return state, {key: members[f"data/{key}"] for key in storages}


def _read_legacy(file: TensorFile) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Before that: five pickles, then each storage behind an 8-byte count."""
    stream = io.BytesIO(file.read_bytes(0, _MAX_PICKLE_BYTES))
    if _unpickle(file, stream)[0] != _LEGACY_MAGIC:
        raise _not_tensors(file, "PyTorch did not write it")
    _version, _system, (state, storages), (order, _) = (_unpickle(file, stream) for _ in range(4))
    spans, position = {}, stream.tell()
    for key in order:
        start = position + 8
        position = start + storages[key].items * storages[key].item_bytes
        spans[key] = (start, position)
    return state, spans
