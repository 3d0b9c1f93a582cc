"""Errors and warnings. Each message names the cause and the cure."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n")  # to drop

# The values of `UnstallError.code`, in OpenAI's spelling, which clients look for.
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
UNKNOWN_PARAMETER = "unknown_parameter"


class UnstallError(Exception):
    """The base of every error that a user can cause.

    Where they are known, `parameter` is the option at fault, or "prompt", and `code` is the kind of fault.
    """

    def __init__(self, *args: object, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(*args)
        self.parameter = parameter
        self.code = code


class ArgumentError(UnstallError, ValueError):
    """An argument, option or prompt is wrong."""


class CheckpointError(UnstallError, OSError):
    """A checkpoint is missing, damaged or not what it seems. An `OSError`, as in transformers."""


class UnsupportedError(UnstallError, ValueError):
    """A checkpoint or call needs something that unstall does not implement."""


class CapacityError(UnstallError):
    """The job does not fit in memory or on the disk."""


class OverPlanError(CapacityError):
    """Loading on the CPU needs more memory than was planned."""


class DrawError(UnstallError):
    """A sequence had no token that it could draw."""


class ClosedError(UnstallError):
    """The model has been closed."""


class UnstallWarning(UserWarning):
    """Something was repaired, or a slower path was taken."""


@contextmanager
def blaming(parameter: str) -> Iterator[None]:
    """An error raised inside is about this parameter, unless it already names one."""
    try:
        yield
    except UnstallError as error:
        error.parameter = error.parameter or parameter
        raise


def warn(message: str) -> None:
    """Warn at the user's own line, so that Python's default filter shows each message once.

    Messages quote checkpoints, whose text must not steer a terminal.
    """
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message.translate(CONTROLS), UnstallWarning, stacklevel=level)
