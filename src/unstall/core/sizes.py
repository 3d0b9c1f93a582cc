"""Counts and bytes as people read and write them."""

import math
import re

from unstall.core import checks
from unstall.core.errors import ArgumentError

_NUMBER = re.compile(r"\s*(\d{1,20}\.?\d*|\.\d+)\s*")
_MOST_GIBIBYTES = 2048  # a bare number above this was meant in some other unit


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_bytes(count: float) -> str:
    for unit, size, digits in (("GiB", 2**30, 2), ("MiB", 2**20, 1), ("KiB", 2**10, 1)):
        if count >= size:
            return f"{count / size:,.{digits}f} {unit}"
    return f"{count:.0f} B"


def parse_bytes(name: str, size: object, wanted: str = "a count of bytes, or a size such as '20GB' or '8 GiB'") -> int:
    parsed = re.fullmatch(r"(\d{1,20}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if parsed is None:
        raise checks.refuse(name, size, wanted)
    return int(float(parsed[1]) * (1024 if parsed[3] else 1000) ** " kmgt".index(parsed[2] or " "))


def parse_gibibytes(name: str, size: object) -> int:
    """In bytes. A bare number counts GiB, also when it comes as text."""
    if isinstance(size, str) and not _NUMBER.fullmatch(size):
        return parse_bytes(name, size, "GiB as a number, or a size such as '5GB' or '4500 MiB'")
    gibibytes = checks.real_number(name, float(size) if isinstance(size, str) else size, 0, math.inf)
    if gibibytes > _MOST_GIBIBYTES:
        raise ArgumentError(f"{name} counts GiB, so {gibibytes:g} is far too many. Add a unit, as in '4500M'.")
    return int(gibibytes * 2**30)


def parse_rate(name: str, rate: str) -> int:
    """In bytes a second. A bare number counts GB/s."""
    size, wanted = rate.strip().lower().removesuffix("/s"), "GB/s as a number, or a rate such as '936GB/s' or '2 TB/s'"
    if not (parsed := parse_bytes(name, f"{float(size):f}gb" if _NUMBER.fullmatch(size) else size, wanted)):
        raise checks.refuse(name, rate, wanted)
    return parsed


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return divide_up(count, unit) * unit
