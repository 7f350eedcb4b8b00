"""One SVG: each row's lead over its peer, on a log scale, with its range and its target."""

import math
from html import escape

from .report import number

WIDTH = 900
LEFT = 420
RIGHT = 820
TOP = 64
PITCH = 26
COLORS = {"met": "#2a78b5", "SHORT": "#d9822b"}
TICKS = [digit * 10.0**power for power in range(-3, 5) for digit in (1, 2, 5)]


def draw(results):
    results = [result for result in results if result.row.at_least and result.ratio]
    values = [
        1,
        2,
        *(value for result in results for value in (result.row.at_least, *result.ratios)),
    ]
    low = max(tick for tick in TICKS if tick <= min(values))
    high = min(tick for tick in TICKS if tick >= max(values))
    bottom = TOP + PITCH * len(results)

    def x(ratio):
        return LEFT + (RIGHT - LEFT) * math.log(ratio / low) / math.log(high / low)

    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 32}" fill="white"/>',
        _text(
            16,
            24,
            "fdcomm beside its peers: right of 1× is ahead",
            extra='font-size="16" font-weight="bold"',
        ),
        _text(
            16,
            44,
            "Bar: ratio of medians, orange if short. Line: range of the rounds. Tick: target.",
        ),
    ]
    for tick in (tick for tick in TICKS if low <= tick <= high):
        parts.append(_line(x(tick), TOP, x(tick), bottom, "#666" if tick == 1 else "#e2e2e2"))
        parts.append(_text(x(tick), bottom + 18, f"{tick:g}×", "middle"))
    for place, result in enumerate(results):
        row = result.row
        y = TOP + PITCH * (place + 0.5)
        parts += [
            _text(LEFT - 10, y + 4, f"{row.title.replace('`', '')} · {row.theirs.who}", "end"),
            _line(x(1), y, x(result.ratio), y, COLORS[result.verdict], 14),
            _line(x(min(result.ratios)), y, x(max(result.ratios)), y, "#222"),
            _line(x(row.at_least), y - 10, x(row.at_least), y + 10, "black", 2),
            _text(WIDTH - 16, y + 4, f"{number(result.ratio)}×", "end", 'font-weight="bold"'),
        ]
    size = f'width="{WIDTH}" height="{bottom + 32}" viewBox="0 0 {WIDTH} {bottom + 32}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, *parts, "</svg>\n"])


def _line(x1, y1, x2, y2, color, width=1):
    ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
    return f'<line {ends} stroke="{color}" stroke-width="{width}"/>'


def _text(x, y, text, anchor="start", extra=""):
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="#222" {extra}>{escape(text)}</text>'
