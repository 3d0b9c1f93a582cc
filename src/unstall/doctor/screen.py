"""The report as one screen of text. The verdict comes first, and what does not fit is left out from the end."""

import textwrap
from collections.abc import Sequence

from rich.text import Text

from unstall.doctor import summary
from unstall.doctor.findings import HEALTHY, Finding, ms
from unstall.doctor.records import ELSEWHERE, HOST, Measurements
from unstall.doctor.summary import Case, printable

WIDTH, HEIGHT = 80, 23  # the prompt takes the last line
_LABEL, _BAR = 24, 26
_INDENT = "   "
_SPEED_STYLES = {"model": "yellow", "beside": "green", "estimate": "cyan", "limit": "bright_black"}


def draw(case: Case, blocks: bool = True) -> Text:
    word, figures = summary.verdict(case)
    lines = [_line((f"{word} ", "bold red" if case.faults else "bold green"), (figures, "bold"))]
    if case.model:
        setup, name = summary.setup(case.model), case.model.name
        room = max(16, WIDTH - len(setup) - 2)
        lines.append(_line((f"{name if len(name) <= room else '...' + name[3 - room :]}: {setup}", "dim")))
        if case.model.tool_format:
            lines.append(
                _line((textwrap.shorten(f"Tool calls: {case.model.tool_format}", WIDTH, placeholder=" ..."), "dim"))
            )
        sections = [_speeds(case, blocks), _time(case.model, blocks), _notes(case)]
    else:
        sections = [[_line((f"{name:<11}", "dim"), (fact, "")) for name, fact in summary.machine_facts(case.machine)]]
        sections.append([_line(("To measure a model: unstall doctor MODEL", "dim"))])
    lines += _findings(case.findings, HEIGHT - len(lines))
    for section in filter(None, sections):
        room = HEIGHT - len(lines) - 1
        if room >= min(3, len(section)):
            lines += [Text(), *section[:room]]
    return Text("\n").join(lines[:HEIGHT])


def _findings(findings: Sequence[Finding], room: int) -> list[Text]:
    """In full for as long as there is room, since half a fix cannot be pasted. The rest are named."""
    lines: list[Text] = []
    for index, finding in enumerate(findings):
        block = _finding(index + 1, finding)
        if index and len(lines) + len(block) + 1 + 2 * (index + 1 < len(findings)) > room:
            rest = ", ".join(one.id for one in findings[index:])
            return lines + _wrapped(f"Also {rest}. --json, --html and .findings have them all.", "", "dim")[:2]
        lines += [Text(), *block] if index == 0 else block
    return lines


def _finding(number: int, finding: Finding) -> list[Text]:
    if finding.id == HEALTHY:
        title = _line((f"{_INDENT}{finding.id}", "bold green"))
    else:
        cost = f"  costs {ms(finding.seconds)} a token" if finding.seconds else ""
        title = _line((f"{number}. {finding.id}", "bold red"), (cost, "red"))
    fix = [line for code in finding.fix.splitlines() for line in _wrapped(code, _INDENT, "cyan")]
    return [title, *_wrapped(finding.evidence, _INDENT, ""), *fix]


def _speeds(case: Case, blocks: bool) -> list[Text]:
    rows = summary.speeds(case)
    most = max(row.high for row in rows)
    lines = [_line(("Tokens a second", "bold"))]
    for row in rows:
        figure = f"{row.figure}, estimated" if row.kind == "estimate" else row.figure
        style = "green" if row.kind == "model" and not case.faults else _SPEED_STYLES[row.kind]
        lines.append(_bar(row.label, row.low / most, row.high / most, figure, style, blocks))
    return lines


def _time(m: Measurements, blocks: bool) -> list[Text]:
    lines = [_line(("Where a token's time goes", "bold"))]
    for kind, seconds in summary.time_spent(m):
        share, style = seconds / m.step, "red" if kind in (HOST, ELSEWHERE) else "blue"
        lines.append(_bar(kind, share, share, f"{share:>3.0%}  {ms(seconds)}", style, blocks))
    return lines


def _notes(case: Case) -> list[Text]:
    return [line for note in summary.notes(case) for line in _wrapped(note, "", "dim")]


def _bar(label: str, low: float, high: float, figure: str, style: str, blocks: bool) -> Text:
    full, light = "█░" if blocks else "#-"
    solid = max(1, round(low * _BAR))
    bar = (full * solid).ljust(round(high * _BAR), light).ljust(_BAR)
    return _line((f"  {label[: _LABEL - 1]:<{_LABEL}}", ""), (bar, style), (f" {figure}", ""))


def _wrapped(text: str, indent: str, style: str) -> list[Text]:
    lines = textwrap.wrap(printable(text), WIDTH - len(indent), break_on_hyphens=False)
    return [_line((indent + line, style)) for line in lines]


def _line(*pieces: tuple[str, str]) -> Text:
    line = Text.assemble(*((printable(text).replace("\n", "?"), style) for text, style in pieces))
    line.truncate(WIDTH)
    return line
