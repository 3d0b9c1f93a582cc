"""Writing JSON a little at a time, so that a large reply is never whole in memory and never holds up the event loop."""

import json
from collections.abc import Iterator
from typing import Any

# All ASCII, so that no line break of any kind in a model's text can end an event.
encode = json.JSONEncoder(separators=(",", ":")).encode


def json_parts(value: Any) -> Iterator[str]:
    """An iterator in `value` becomes an array. Its items are made only as they are written, and each is one part."""
    if isinstance(value, dict):
        yield "{"
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else ''}{encode(key)}:"
            yield from json_parts(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for place, item in enumerate(value):
            if place:
                yield ","
            yield from json_parts(item) if isinstance(value, list) else (encode(item),)
        yield "]"
    else:
        yield encode(value)
