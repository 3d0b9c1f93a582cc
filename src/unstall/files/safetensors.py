"""The safetensors format: a length, a JSON header, then the bytes.

The library's reader copies each tensor whole and cannot give pages back, so the header is read here.
"""

import json

from unstall.files.mapped import MappedFile, MappedTensor

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_safetensors(file: MappedFile) -> dict[str, MappedTensor]:
    length = int.from_bytes(file.memory[:8], "little")
    base = 8 + length
    if length > _MAX_HEADER_BYTES or base > len(file.memory):
        raise file.damaged("it does not begin with a whole safetensors header")
    try:
        header = json.loads(file.memory[8:base])
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            if not 0 <= start <= stop:
                raise ValueError(f"the offsets of {name!r}")
            tensors[name] = MappedTensor(file, name, str(entry["dtype"]), entry["shape"], (base + start, base + stop))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise file.damaged(f"its safetensors header is not valid ({error})") from error
    return tensors
