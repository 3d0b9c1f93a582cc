"""The safetensors format: a length, a JSON header, then the bytes.

The library's reader maps the file and copies each tensor whole, so the header is read here.
"""

import json

from unstall.files.tensor_file import StoredTensor, TensorFile

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_safetensors(file: TensorFile) -> dict[str, StoredTensor]:
    length = int.from_bytes(file.read_bytes(0, 8), "little")
    base = 8 + length
    if length > _MAX_HEADER_BYTES or base > file.size:
        raise file.damaged("it does not begin with a whole safetensors header")
    try:
        header = json.loads(file.read_bytes(8, base))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            if not 0 <= start <= stop:
                raise ValueError(f"the offsets of {name!r}")
            tensors[name] = StoredTensor(file, name, str(entry["dtype"]), entry["shape"], (base + start, base + stop))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise file.damaged(f"its safetensors header is not valid ({error})") from error
    return tensors
