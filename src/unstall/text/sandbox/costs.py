"""What a filter, method or operator may cost, in bytes, judged from its arguments before it runs.

Nothing can interrupt one, so where its time grows faster than its result, the time is counted as bytes too.
"""

import re
import sys
from collections.abc import Callable, Sequence, Sized
from string import Formatter
from typing import Any

from unstall.text.sandbox.budget import Budget

# Given the budget, the subject (a filter's value, a method's owner or the left operand) and the other arguments.
Cost = Callable[[Budget, Any, Sequence[Any]], int]

ITEM = 96  # a small object, and a pointer to it
_UNBOUNDED = sys.maxsize
_PERCENT_WIDTHS = re.compile(r"[%)][-+ #]*([\d*]*)\.?([\d*]*)")


def linear(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return 4 * (budget.size_of(subject) + _size(budget, arguments))


def _size(budget: Budget, arguments: Sequence[Any]) -> int:
    return sum(map(budget.size_of, arguments)) + len(arguments)


def _text(budget: Budget, subject: Any) -> str:
    budget.reserve(linear(budget, subject, ()))
    return str(subject)


def _count(subject: Any) -> int:
    return len(subject) if isinstance(subject, Sized) else 1


def _width(arguments: Sequence[Any]) -> int:
    return max((abs(argument) for argument in arguments if isinstance(argument, int)), default=0)


def _each_item(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    """For filters that only pass the items on, to other filters and tests."""
    return _count(subject) * (ITEM + _size(budget, arguments))


def _each_item_in_full(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return _each_item(budget, subject, arguments) + linear(budget, subject, arguments)


def _each_character(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return 8 * linear(budget, subject, arguments)


def _quadratic(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return (linear(budget, subject, arguments) // 8) ** 2


def _search(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    """At worst each character of the subject is compared with each of the argument."""
    return linear(budget, subject, arguments) + budget.size_of(subject) * _size(budget, arguments) // 32


def _split(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    separator = next((argument for argument in arguments if isinstance(argument, str)), None)
    pieces = subject.count(separator) if separator else len(subject) // 2
    return _search(budget, subject, arguments) + ITEM * pieces


def _padded(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return linear(budget, subject, arguments) + 4 * _width(arguments)


def _in_groups(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return _each_item(budget, subject, arguments) + ITEM * _width(arguments)


def _indented(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    lines = 1 + sum(map(_text(budget, subject).count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
    return linear(budget, subject, arguments) + lines * (ITEM + _width(arguments) + _size(budget, arguments))


def _tabs_expanded(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return linear(budget, subject, arguments) + subject.count("\t") * max(8, _width(arguments))


def _replaced(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    text = _text(budget, subject)
    places = max((text.count(str(argument)) for argument in arguments if argument != ""), default=0)
    if "" in arguments:  # if it is the old text it is found everywhere, and if the new it adds nothing
        places = len(text) + 1
    return linear(budget, subject, arguments) + places * sum(len(str(argument)) for argument in arguments)


def _translated(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return len(subject) * _size(budget, arguments)


def _joined(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return sum(_each_item_in_full(budget, items, [subject]) for items in arguments)


def _summed(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    joins_lists = any(isinstance(argument, list | tuple) for argument in arguments)
    copies = _count(subject) * budget.size_of([subject, arguments]) // 64 if joins_lists else 0
    return _each_item_in_full(budget, subject, arguments) + copies


def _rounded(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    return _width(arguments) ** 2  # it works out a power of ten


def _as_json(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    layout = _width(arguments) + sum(budget.size_of(part) for part in arguments if not isinstance(part, int | None))
    text_only = isinstance(subject, str)
    return budget.size_of(subject) * (6 if text_only else 6 + layout // 2)


def percent_formatted(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    pattern = _text(budget, subject)
    budget.reserve(ITEM * len(pattern))
    widths = [width for match in _PERCENT_WIDTHS.findall(pattern) for width in match if width]
    if any("*" in width for width in widths):
        return _UNBOUNDED
    return len(pattern) + pattern.count("%") * _size(budget, arguments) + sum(map(int, widths))


def _brace_formatted(budget: Budget, subject: Any, arguments: Sequence[Any]) -> int:
    budget.reserve(ITEM * subject.count("{"))
    specs = [spec or "" for _, field, spec, _ in Formatter().parse(subject) if field is not None]
    if any("{" in spec for spec in specs):  # a width that is itself worked out
        return _UNBOUNDED
    widths = sum(int(digits[0]) for spec in specs for digits in re.finditer(r"\d+", spec))
    return len(subject) + len(specs) * _size(budget, arguments) + widths


def _table(costs: dict[str, Cost | None]) -> dict[str, Cost | None]:
    return {name: cost for names, cost in costs.items() for name in names.split()}


# None is for those that make nothing and take no time. Filters that are not listed are linear.
FILTERS = _table(
    {
        "count length d default first last random items": None,
        "map select reject selectattr rejectattr reverse": _each_item,
        "list join sort dictsort groupby unique min max": _each_item_in_full,
        "title wordcount urlencode xmlattr": _each_character,
        "pprint striptags urlize wordwrap": _quadratic,
        "trim": _search,
        "center": _padded,
        "batch slice": _in_groups,
        "indent": _indented,
        "replace": _replaced,
        "sum": _summed,
        "round": _rounded,
        "tojson": _as_json,
        "format": percent_formatted,
    }
)
# Methods of strings that are not listed cannot be called.
STRING_METHODS = _table(
    {
        "capitalize casefold lower upper swapcase title removeprefix removesuffix startswith endswith": linear,
        "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace": linear,
        "istitle isupper": linear,
        "strip lstrip rstrip find rfind index rindex count partition rpartition": _search,
        "split rsplit splitlines": _split,
        "center ljust rjust zfill": _padded,
        "expandtabs": _tabs_expanded,
        "replace": _replaced,
        "maketrans": _each_character,
        "translate": _translated,
        "join": _joined,
        "format format_map": _brace_formatted,
    }
)
