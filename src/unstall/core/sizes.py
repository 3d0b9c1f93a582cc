"""Byte counts as people read and write them."""

import re

from unstall.core import checks


def format_bytes(count: float) -> str:
    for unit, size, digits in (("GiB", 2**30, 2), ("MiB", 2**20, 1), ("KiB", 2**10, 1)):
        if count >= size:
            return f"{count / size:,.{digits}f} {unit}"
    return f"{count:.0f} B"


def parse_bytes(name: str, size: object, wanted: str = "a count of bytes, or a size such as '20GB' or '8 GiB'") -> int:
    parsed = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if parsed is None:
        raise checks.refuse(name, size, wanted)
    return int(float(parsed[1]) * (1024 if parsed[3] else 1000) ** " kmgt".index(parsed[2] or " "))
