"""Markdown tables, targets and the files that results go to."""

import json
import os
import platform
import re
import subprocess
import time
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from benchmarks.turns import Ratio

ROOT = Path(__file__).resolve().parent.parent
TARGET_COLUMNS = ("Check", "Measured", "Target", "Verdict")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Short rows are filled out, and None is shown as a dash."""

    def line(cells: Sequence[object]) -> str:
        texts = ["-" if cell is None else " ".join(str(cell).replace("|", r"\|").split()) for cell in cells]
        return f"| {' | '.join(texts + [''] * (len(columns) - len(texts)))} |"

    return "\n".join([line(columns), "|---" * len(columns) + "|", *map(line, rows)])


def target(
    check: str, measured: Ratio | float | None, limit: float, *, at_most: bool = False, form: str = "{:.2f}x"
) -> tuple[str, str | None, str, str]:
    """A row for `TARGET_COLUMNS`. What was not measured never counts as met."""
    wanted = f"{'at most' if at_most else 'at least'} {form.format(limit)}"
    if measured is None:
        return check, None, wanted, "not measured"
    value, shown = (
        (measured.median, str(measured)) if isinstance(measured, Ratio) else (measured, form.format(measured))
    )
    return check, shown, wanted, "met" if (value <= limit if at_most else value >= limit) else "**missed**"


def processor() -> str:
    """The name alone says little on a virtual machine, so the family and the vector instructions go with it."""
    pairs = re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    info = dict(reversed(pairs))
    flags = info.get("flags", info.get("Features", "")).split()
    wanted = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm", "sve")
    details = [f"{key.removeprefix('cpu ')} {info[key]}" for key in ("cpu family", "model") if key in info]
    details += [flag for flag in wanted if flag in flags]
    return f"{info.get('model name', platform.machine())} ({', '.join(details)})"


class Report:
    """Each section has its own file, so a stage that is run alone replaces only its own. report.md joins them."""

    def __init__(self, folder: Path, threads: int, turns: int) -> None:
        self.folder = folder
        (folder / "sections").mkdir(parents=True, exist_ok=True)
        describe = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
        self.processor = processor()
        self.machine = f"{self.processor}; threads: {threads}; turns: {turns}"
        self._origin = (
            f"commit {describe.stdout.strip() or 'unknown'}; load average {os.getloadavg()[0]:.1f} at the start"
        )

    def record(self, job: str, name: Hashable, turn: int, figure: object) -> None:
        entry = {"time": time.strftime("%F %T"), "job": job, "engine": str(name), "turn": turn, "figure": figure}
        with (self.folder / "turns.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)

    def section(self, title: str, *paragraphs: str) -> None:
        conditions = f"{self.machine}; {self._origin}; {time.strftime('%F %R')}."
        text = "\n\n".join([f"## {title}", conditions, *filter(None, paragraphs)]) + "\n"
        print(text, flush=True)
        sections = self.folder / "sections"
        name = re.sub(r"[^a-z0-9.]+", "-", title.lower())
        (sections / f"{name}.md").write_text(text, encoding="utf-8")
        texts = [file.read_text(encoding="utf-8") for file in sorted(sections.glob("*.md"))]
        (self.folder / "report.md").write_text("\n".join(["# Benchmark\n", *texts]), encoding="utf-8")
