"""What the jobs have written so far, and the report that is made of it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.jobs import Job, Row, Setting, Stage, Target
from benchmarks.gpu.stages import DENSE
from benchmarks.report import TARGET_COLUMNS, table, target

STOPPED = "stopped, as time ran out"
_OUTCOMES, _PASSED, _MET = "Jobs", "passed", "met"
_LOG_CHARACTERS = 200_000  # the last of each job's


def write_row(file: Path, row: Row) -> None:
    with file.open("a") as output:
        print(json.dumps(row), file=output)


class Results:
    """Each job has files of its own. After each job, report.md, results.jsonl and log.txt join them all."""

    def __init__(self, setting: Setting, stages: dict[str, Stage]) -> None:
        self._setting, self._jobs = setting, [job for stage in stages.values() for job in stage.jobs]
        (setting.out / "jobs").mkdir(parents=True, exist_ok=True)

    def rows_file(self, job: Job) -> Path:
        return self._setting.out / "jobs" / f"{re.sub(r'[^A-Za-z0-9_]+', '-', job.name)}.jsonl"

    def log_file(self, job: Job) -> Path:
        return self.rows_file(job).with_suffix(".log")

    def forget(self, job: Job) -> None:
        for file in (self.rows_file(job), self.log_file(job)):
            file.unlink(missing_ok=True)

    def end(self, job: Job, status: int | str, seconds: float) -> str:
        """Returns the job's outcome."""
        wrong = [row for each in job.targets if each.fails and (row := self._judge(job, each))[-1] == "**missed**"]
        if status == STOPPED:
            outcome = STOPPED
        elif status:
            last_line = _text(self.log_file(job)).strip().rpartition("\n")[2]
            outcome = f"**failed** with status {status}: {last_line[:300]}"
        else:
            outcome = f"**failed**: {wrong[0][0]} is {wrong[0][1]}, not {wrong[0][2]}" if wrong else _PASSED
        write_row(self.rows_file(job), {"table": _OUTCOMES, "Outcome": outcome, "Seconds": round(seconds)})
        self._join()
        return outcome

    def has_ended(self, job: Job) -> bool:
        return self._last(job, "Outcome") not in (None, STOPPED)

    def has_passed(self, job: Job) -> bool:
        return self._last(job, "Outcome") == _PASSED

    def summary(self) -> str:
        targets = self._targets()
        missed = [row for row in targets if row[1] is not None and row[-1] != _MET]
        met = sum(row[-1] == _MET for row in targets)
        counts = f"Targets: {met} met, {len(missed)} missed, {len(targets) - met - len(missed)} not measured."
        return "\n\n".join([*self._caution(), counts, *([table(TARGET_COLUMNS, missed)] if missed else [])])

    def _join(self) -> None:
        rows = [{"Job": job.name, **row} for job in self._jobs for row in self._rows(job)]
        logs = [
            f"== {job.name}\n{text[-_LOG_CHARACTERS:]}" for job in self._jobs if (text := _text(self.log_file(job)))
        ]
        report = "\n\n".join(self._report(rows))
        texts = {"results.jsonl": map(json.dumps, rows), "log.txt": logs, "report.md": [report]}
        for name, lines in texts.items():
            (self._setting.out / name).write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _report(self, rows: list[Row]) -> Iterator[str]:
        yield from ("# GPU benchmark", *self._caution(), "## Targets", table(TARGET_COLUMNS, self._targets()))
        tables: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            tables[row["table"]].append(row)
        for title in sorted(tables, key=lambda title: title == _OUTCOMES):
            columns = list(dict.fromkeys(column for row in tables[title] for column in row if column != "table"))
            yield f"## {title}"
            yield table(columns, [[_shown(row.get(column)) for column in columns] for row in tables[title]])
        if published := _for_the_manual(rows):
            yield from ("## For the manual", published)

    def _caution(self) -> list[str]:
        return ["**The CPU stood in for the GPU, so nothing here says anything of one.**"] * self._setting.on_cpu

    def _targets(self) -> list[tuple[str, str | None, str, str]]:
        return [self._judge(job, each) for job in self._jobs for each in job.targets]

    def _judge(self, job: Job, each: Target) -> tuple[str, str | None, str, str]:
        measured = self._last(job, each.column)
        return target(f"{job.name}: {each.column}", measured, each.limit, at_most=each.at_most, form=each.form)

    def _last(self, job: Job, column: str) -> object:
        return next((row[column] for row in reversed(self._rows(job)) if column in row), None)

    def _rows(self, job: Job) -> list[Row]:
        """A job that is running, or was killed, may have left part of a line."""
        return [json.loads(line) for line in _text(self.rows_file(job)).splitlines() if line.endswith("}")]


def _for_the_manual(rows: list[Row]) -> str | None:
    """The table `gpu`, in the form that `benchmarks.figures` takes."""
    by_job = {row["Job"]: row for row in rows if "Decode over llama.cpp" in row}
    widths = [by_job.get(f"{DENSE}, {kind}, whole") for kind in ("BF16", "Q8_0", "Q4_0")]
    if None in widths:
        return None
    lines = [
        [DENSE, engine, *(f"{row[f'{part}, {engine}']:,.0f}" for part in ("Decode", "Prefill") for row in widths)]
        for engine in ("unstall", "llama.cpp")
    ]
    return table(["Model", "Engine", "Decode, 16-bit", "8-bit", "4-bit", "Prefill, 16-bit", "8-bit", "4-bit"], lines)


def _shown(value: object) -> object:
    if not isinstance(value, float):
        return value
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _text(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""
