"""Horizontal bars as SVG: a row for each engine and a panel for each job."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from statistics import median

MARGIN, LABELS, PANEL, FIGURES = 16, 190, 330, 60  # widths; FIGURES is the room for the number after the longest bar
TOP, PITCH, BAR = 88, 24, 16
OURS, THEIRS, INK, FAINT = "#1f6feb", "#b4bcc6", "#1f2328", "#59636e"


@dataclass(frozen=True)
class Row:
    label: str
    ours: bool  # a row of ours opens a new group
    turns: Sequence[Sequence[float] | None]  # for each panel, the figure of each turn


def draw(title: str, subtitle: str, panels: Sequence[str], rows: Sequence[Row]) -> str:
    """Bars start at zero and end at the median. A thin line spans the turns."""
    parts = [_text(MARGIN, 28, title, size=17, bold=True), _text(MARGIN, 47, subtitle, size=11, colour=FAINT)]
    lefts = [MARGIN + LABELS + PANEL * n for n in range(len(panels))]
    scales = [(PANEL - FIGURES) / max(max(row.turns[n] or [1]) for row in rows) for n in range(len(panels))]
    parts += [_text(left, TOP - 10, name, bold=True) for left, name in zip(lefts, panels, strict=True)]
    y = TOP
    for row in rows:
        y += PITCH // 2 if row.ours and y > TOP else 0
        parts.append(_text(lefts[0] - 10, y + 12, row.label, bold=row.ours, anchor="end"))
        for left, scale, turns in zip(lefts, scales, row.turns, strict=True):
            if not turns:
                parts.append(_text(left, y + 12, "not measured", colour=FAINT))
                continue
            middle, low, high = median(turns), left + min(turns) * scale, left + max(turns) * scale
            fill = OURS if row.ours else THEIRS
            parts += [
                f'<rect x="{left}" y="{y}" width="{middle * scale:.1f}" height="{BAR}" fill="{fill}"/>',
                f'<path d="M{low:.1f} {y + BAR // 2}H{high:.1f}" stroke="{INK}"/>',
                _text(high + 6, y + 12, f"{middle:,.{0 if middle >= 100 else 1}f}", bold=row.ours),
            ]
        y += PITCH
    parts.append(
        _text(MARGIN, y + 16, "Longer is faster. Bars are medians; lines span the turns.", size=11, colour=FAINT)
    )
    width, height = lefts[-1] + PANEL, y + 30
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    background = f'<rect width="{width}" height="{height}" fill="#fff"/>'
    return "\n".join([f'<svg {frame} font-family="sans-serif">', background, *parts, "</svg>\n"])


def _text(
    x: float, y: float, text: str, size: int = 12, bold: bool = False, anchor: str = "start", colour: str = INK
) -> str:
    style = f'font-size="{size}" font-weight="{"bold" if bold else "normal"}" text-anchor="{anchor}" fill="{colour}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
