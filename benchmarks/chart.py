"""The one chart: each op's time as a multiple of a plain tensor's."""

from __future__ import annotations

from html import escape

from meters import Table

SERIES = {"torch": ("DTensor", "#9aa0a6"), "ours": ("hyper_dtensor", "#1a73e8")}
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 720, 230, 50, 60, 28, 11


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" fill="{colour}"/>'


def overhead(warm: Table) -> str:
    ratios = {op: {key: row[key] / row["plain"] for key in SERIES} for op, row in warm.items()}
    unit = (WIDTH - LEFT - RIGHT) / max(max(row.values()) for row in ratios.values())
    height = TOP + ROW * len(ratios) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="12" fill="#202124">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        _text(LEFT, 22, "Time of a warm call, with a plain tensor's as 1", 'font-size="15"'),
    ]
    for i, (label, colour) in enumerate(SERIES.values()):
        parts += [_bar(LEFT + 100 * i, 35, BAR, colour), _text(LEFT + 100 * i + 16, 45, label)]
    for line, (op, row) in enumerate(ratios.items()):
        top = TOP + ROW * line
        parts.append(_text(LEFT - 8, top + BAR + 4, op.replace("`", ""), 'text-anchor="end"'))
        for i, (key, (_, colour)) in enumerate(SERIES.items()):
            y, width = top + BAR * i, row[key] * unit
            parts.append(_bar(LEFT, y, width, colour))
            parts.append(_text(LEFT + width + 4, y + 9, f"{row[key]:.1f}", 'font-size="10"'))
    return "\n".join([*parts, "</svg>\n"])
