"""Writes the results in benchmarks/measured/ into the docs: `python -m benchmarks.figures`. Needs Python 3.11.

A page asks for a table with `<!-- figures: NAME -->` and `<!-- end -->`, and gets every machine's rows between them.
The tables that no page asks for go to benchmarks/FIGURES.md, so each stands once.
"""

import re
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import tomllib

from benchmarks.report import ROOT, table

_BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_INTRODUCTION = """\
# All figures

`python -m benchmarks.figures` writes this page from `measured/`. [Speed](../docs/speed.md) and
[Quantization](../docs/precision.md#quality) have the main tables, and [Benchmarks](README.md) the method.

Speeds are tokens a second. A ratio is unstall's speed over the other's: the median of five turns, with its range. A
star marks a single turn. The CPUs are shared and drift by up to a third, so compare only within a table."""


@dataclass(frozen=True)
class Run:
    """The heading of one file: what ran, and where."""

    machine: str  # short, for a table's cell
    hardware: str  # in full, with the versions of the other engines
    commit: str
    outdated: str = ""  # what has changed since, if it could move the figures
    headline: str = ""  # the model whose decode speed the README shows

    def __str__(self) -> str:
        warning = f" **Older than the code:** {self.outdated}" if self.outdated else ""
        return f"{self.hardware}, at commit {self.commit}.{warning}"


@dataclass(frozen=True)
class Table:
    run: Run
    name: str
    markdown: str  # as in a benchmark's report.md
    command: str = ""
    title: str = ""
    note: str = ""

    @property
    def columns(self) -> list[str]:
        return _cells(self.markdown.strip().splitlines()[0])

    @property
    def rows(self) -> list[list[str]]:
        return [_cells(line) for line in self.markdown.strip().splitlines()[2:]]

    @property
    def caption(self) -> str:
        return " ".join(filter(None, [self.command and f"From `{self.command}`.", self.note]))


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip()[1:-1].split("|")]


def read_tables(folder: Path) -> list[Table]:
    tables: dict[tuple[str, str], Table] = {}
    for path in sorted(folder.glob("*.toml")):
        heading = tomllib.loads(path.read_text(encoding="utf-8"))
        entries = heading.pop("tables")
        run = Run(**heading)
        for name, entry in entries.items():
            found = Table(run, name, **entry)
            if any(len(row) != len(found.columns) for row in found.rows):
                raise ValueError(f"{path.name}: each row of {name} needs {len(found.columns)} cells.")
            if other := tables.get((run.machine, name)):
                raise ValueError(f"{path.name}: {run.machine} has {name} at {other.run.commit} too. Delete the older.")
            tables[run.machine, name] = found
    return list(tables.values())


def joined(name: str, tables: list[Table]) -> str:
    """One table with every machine's rows, and under it where each machine's came from."""
    parts = [part for part in tables if part.name == name]
    if len({tuple(part.columns) for part in parts}) != 1:
        raise ValueError(f"A page asks for {name}, so a file must have it, and all that do need the same columns.")
    if len(parts) == 1:
        return f"{table(parts[0].columns, parts[0].rows)}\n\n{parts[0].run} {parts[0].caption}"
    rows = [[part.run.machine, *row] for part in parts for row in part.rows]
    sources = [f"- {part.run} {part.caption}" for part in parts]
    return "\n".join([table(["Machine", *parts[0].columns], rows), "", *sources])


def headline(tables: list[Table]) -> str:
    """For the README: the decode columns of each machine's headline model."""
    rows = []
    for part in tables:
        if part.name in ("cpu", "gpu"):
            for model, engine, *speeds in part.rows:
                if model == part.run.headline:
                    age = " (older code)" if part.run.outdated else ""
                    rows.append([f"{model}, {part.run.machine}{age}", engine, *speeds[:3]])
    for above, row in reversed(list(pairwise(rows))):
        if row[0] == above[0]:
            row[0] = ""
    return table(["Decode, tokens a second", "Engine", "16-bit", "8-bit", "4-bit"], rows)


def remainder(tables: list[Table]) -> str:
    paragraphs = [_INTRODUCTION]
    for run in dict.fromkeys(part.run for part in tables):
        paragraphs += [f"## {run.machine}, at {run.commit}", str(run)]
        for part in tables:
            if part.run == run:
                paragraphs += [f"### {part.title or part.name}", table(part.columns, part.rows), part.caption]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def pages(root: Path) -> dict[Path, str]:
    """What each page should hold."""
    tables = read_tables(root / "benchmarks/measured")
    shown = set()

    def fill(block: re.Match[str]) -> str:
        start, name, end = block.groups()
        shown.add(name)
        return f"{start}{headline(tables) if name == 'headline' else joined(name, tables)}\n{end}"

    paths = [root / "README.md", *root.glob("docs/**/*.md")]
    texts = {path: _BLOCK.sub(fill, path.read_text(encoding="utf-8")) for path in paths}
    return texts | {root / "benchmarks/FIGURES.md": remainder([part for part in tables if part.name not in shown])}


def main() -> None:
    for path, text in pages(ROOT).items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
            print(f"wrote {path.relative_to(ROOT)}", file=sys.stderr)


if __name__ == "__main__":
    main()
