"""`Report`: what `diagnose` returns."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from unstall.core.errors import ArgumentError
from unstall.doctor import screen, summary
from unstall.doctor.findings import judge
from unstall.doctor.records import MachineInfo, Measurements


class Report:
    """Prints as one screen of text. `findings` has the costliest first."""

    def __init__(
        self, machine: MachineInfo, model: Measurements | None = None, beside: Measurements | None = None
    ) -> None:
        self.findings = judge(machine, model)
        self._case = summary.Case(machine, model, self.findings, beside)

    def to_dict(self) -> dict[str, Any]:
        """The verdict, the findings and every measurement, in types that JSON has."""
        case = self._case
        return {
            "verdict": " ".join(summary.verdict(case)),
            "findings": [asdict(finding) for finding in self.findings],
            "machine": asdict(case.machine, dict_factory=_with_lists),
            "model": case.model and _model_dict(case.model),
            "beside": case.beside and _model_dict(case.beside),
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file and no network."""
        from unstall.doctor.page import render

        write_file(path, render(self._case))

    def __str__(self) -> str:
        return lines_of(self).plain

    __repr__ = __str__


def lines_of(report: Report) -> Any:
    """The text with its colours, as rich has it."""
    return screen.draw(report._case, blocks=(getattr(sys.stdout, "encoding", "") or "utf-8").lower().startswith("utf"))


def write_file(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).expanduser().write_text(text, encoding="utf-8", errors="replace")
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(f"Cannot write {path}: {cause}. Name a file in a folder that you may write to.") from None


def _model_dict(m: Measurements) -> dict[str, Any]:
    headline = {"engine": m.engine, "ms_per_token": 1e3 * m.step, "floor_ms_per_token": 1e3 * m.floor_seconds}
    return headline | asdict(m, dict_factory=_with_lists)


def _with_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields}
