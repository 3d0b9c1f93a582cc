"""Errors that a script's `except` clauses catch as they did transformers' own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from unstall.core.errors import ArgumentError, UnstallError, UnsupportedError


def rejection(kind: type, message: str) -> ArgumentError:
    """An `ArgumentError` that is also of the `kind` that transformers raises for this mistake."""
    return _also(kind)(message)


def unsupported(what: str, cure: str = "Leave it out, or use transformers for this call.") -> UnsupportedError:
    return UnsupportedError(f"unstall does not support {what}. {cure}")


@contextmanager
def checked_by_transformers() -> Iterator[None]:
    """Keep the type and text of what transformers' own checks raise, and make it an `UnstallError` too."""
    try:
        yield
    except UnstallError:
        raise
    except (ValueError, TypeError) as error:
        raise rejection(TypeError if isinstance(error, TypeError) else ValueError, str(error)) from error


@cache
def _also(kind: type) -> type[ArgumentError]:
    if issubclass(ArgumentError, kind):
        return ArgumentError
    return type("ArgumentError", (ArgumentError, kind), {"__module__": ArgumentError.__module__})
