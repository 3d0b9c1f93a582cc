"""Reading JSON that a user wrote."""

import json
from typing import Any, NoReturn

from unstall.core.errors import ArgumentError


def parse_json(name: str, text: str | bytes, max_depth: int) -> Any:
    too_deep = ArgumentError(f"{name} nests more than {max_depth} levels deep. Flatten it.")
    try:
        value = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, parse_constant=_not_json)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ArgumentError(f"{name} is not valid JSON: {error}.") from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        if not level:
            break
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for siblings in children for child in siblings if isinstance(child, (dict, list))]
    if level:
        raise too_deep
    return value


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
