"""The report as one page. It has no script and fetches nothing, and the template escapes all text."""

from importlib.resources import files
from typing import Any

import jinja2

from unstall.core.sizes import format_bytes
from unstall.doctor import records, summary
from unstall.doctor.findings import ms
from unstall.doctor.records import Measurements
from unstall.doctor.summary import Case

_COLOURS = {
    records.HOST: "bad",
    records.ELSEWHERE: "bad",
    records.MATRICES: "blue",
    records.KERNELS: "blue",
    records.HEAD: "teal",
    records.ATTENTION: "violet",
    records.SAMPLING: "amber",
    records.OTHER: "grey",
}


def render(case: Case) -> str:
    def text_only(value: Any) -> Any:
        return summary.printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True, finalize=text_only, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"ms": ms, "size": format_bytes, "percent": lambda share: f"{100 * share:.2f}%"}
    folder, m = files("unstall.doctor"), case.model
    return environment.from_string((folder / "page.html").read_text(encoding="utf-8")).render(
        case=case,
        m=m,
        summary=summary,
        colours=_COLOURS,
        is_gpu=records.is_gpu,
        chart=m and _chart(m, case.beside),
        style=(folder / "page.css").read_text(encoding="utf-8"),
    )


def _chart(m: Measurements, beside: Measurements | None) -> dict[str, Any]:
    """Time for each token against its position, in a square of 100 that the page stretches."""
    shown = [one for one in (m, beside) if one]
    first, last = m.prompt_tokens + 2, m.prompt_tokens + 1 + max(2, len(m.step_seconds))
    # One step that the system held up must not flatten the rest.
    top = _round_up(1.1 * max(m.floor_seconds, *(min(max(one.step_seconds), 3 * one.typical_step) for one in shown)))

    def points(one: Measurements) -> str:
        steps = one.step_seconds[: len(m.step_seconds)]
        return " ".join(
            f"{100 * i / (last - first):.2f},{100 - 100 * min(1, s / top):.2f}" for i, s in enumerate(steps)
        )

    return {
        "first": first,
        "last": last,
        "ticks": [f"{1e3 * top * share:g} ms" for share in (1, 0.5, 0)],
        "floor": f"{100 - 100 * m.floor_seconds / top:.2f}",
        "model": points(m),
        "beside": beside and points(beside),
    }


def _round_up(seconds: float) -> float:
    steps = (digit * 10.0**power for power in range(-7, 6) for digit in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8))
    return next(step for step in steps if step >= seconds)
