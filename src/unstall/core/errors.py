"""Errors and warnings. Each message names the cause and the cure."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n")  # to drop


class UnstallError(Exception):
    """The base of every error that a user can cause."""


class ArgumentError(UnstallError, ValueError):
    """An argument, option or prompt is wrong."""


class CheckpointError(UnstallError, OSError):
    """A checkpoint is missing, damaged or not what it seems. An `OSError`, as in transformers."""


class UnsupportedError(UnstallError, ValueError):
    """A checkpoint or call needs something that unstall does not implement."""


class CapacityError(UnstallError):
    """The job does not fit in memory or on the disk."""


class ClosedError(UnstallError):
    """The model has been closed."""


class UnstallWarning(UserWarning):
    """Something was repaired, or a slower path was taken."""


def warn(message: str) -> None:
    """Warn at the user's own line, so that Python's default filter shows each message once.

    Messages quote checkpoints, whose text must not steer a terminal.
    """
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message.translate(CONTROLS), UnstallWarning, stacklevel=level)
