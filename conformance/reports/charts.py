"""The geometry of the page's heat maps and timing plots. The templates draw it as SVG."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

from conformance.reports.timing_tables import duration, seconds_of
from conformance.results import CurvePoint, HeatMap, Timing

HEAT_LEVELS = ("within the allowance", "up to 10×", "up to 1,000×", "more", "NaN or infinite")
_HEAT_LIMITS = (1, 10, 1000)  # the largest share of the allowance in each of the first levels
_HEAT_BOX = (384, 224)  # pixels
_LARGEST_BLOCK, _LABELLED_BLOCK = 56, 40  # pixels; a smaller block has no room for its number
_PLOT_X, _PLOT_Y = (56, 304), (150, 12)  # where the data's extremes go in the 320 by 190 view
_LEAST_DECADE = -10  # of an error, so that a tiny one does not squeeze the rest
_X_LABEL_WIDTH, _MOST_Y_TICKS = 36, 7


def _heat_level(share: float) -> int:
    if not math.isfinite(share):
        return len(HEAT_LEVELS) - 1
    return bisect_left(_HEAT_LIMITS, share)


def heat_picture(heat_map: HeatMap) -> dict[str, Any] | None:
    """Return what the template needs to draw a heat map, or None if that is empty."""
    cells = heat_map.cells
    rows, columns = len(cells), max(map(len, cells), default=0)
    if not columns:
        return None
    paths: dict[int, str] = defaultdict(str)
    for y, row in enumerate(cells):
        x = 0
        for level, run in groupby(map(_heat_level, row)):
            length = len(list(run))
            paths[level] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    block = max(1, min(_LARGEST_BLOCK, _HEAT_BOX[0] // columns, _HEAT_BOX[1] // rows))
    shares = [(x, y, share) for y, row in enumerate(cells) for x, share in enumerate(row)]
    labelled = shares if block >= _LABELLED_BLOCK else []
    return {
        "rows": rows,
        "columns": columns,
        "width": max(columns * block, _LABELLED_BLOCK),
        "height": max(rows * block, _LABELLED_BLOCK),  # a single row is still easy to see
        "paths": paths,  # an SVG path for each level, in units of one block
        "labels": [(x, y, _heat_level(share), _short_share(share)) for x, y, share in labelled],
        "wrong": sum(_heat_level(share) > 0 for _, _, share in shares),
        "blocks": len(shares),
        "exact": len(shares) == math.prod(heat_map.shape),  # each block is one entry
    }


def _short_share(share: float) -> str:
    if 10 <= share < 1000:
        return f"{share:.0f}"
    text = f"{share:.1f}" if share < 10 else f"{share:.0e}"
    return text.replace("e+0", "e").replace("e+", "e")


def timing_plot(timings: list[Timing], phase: str) -> dict[str, Any] | None:
    """Return the lines and ticks of time against size on logarithmic axes, or None if empty."""
    points = sorted(
        (timing.elements, seconds, timing.subject)
        for timing in timings
        if (seconds := seconds_of(timing, phase)) and timing.elements > 0
    )
    if not points:
        return None
    sizes = sorted({elements for elements, _, _ in points})
    exponents = [math.log10(seconds) for _, seconds, _ in points]
    decades = range(math.floor(min(exponents)), math.floor(max(exponents)) + 2)
    x = _scale(math.log10(sizes[0]), math.log10(sizes[-1]), *_PLOT_X)
    y = _scale(decades[0], decades[-1], *_PLOT_Y)
    lines = defaultdict(list)
    for elements, seconds, subject in points:
        lines[subject].append((x(math.log10(elements)), y(math.log10(seconds))))
    x_ticks: list[tuple[int, str]] = []
    for size in sizes:
        if not x_ticks or x(math.log10(size)) - x_ticks[-1][0] >= _X_LABEL_WIDTH:
            x_ticks.append((x(math.log10(size)), _short_count(size)))
    y_ticks = [(y(decade), duration(float(f"1e{decade}"))) for decade in decades]
    y_ticks = y_ticks[:: math.ceil(len(y_ticks) / _MOST_Y_TICKS)]
    return {"lines": lines, "x_ticks": x_ticks, "y_ticks": y_ticks}


def error_plot(points: list[CurvePoint]) -> dict[str, Any]:
    """Return the lines and ticks of an error and its allowance along a model, on a log scale."""
    values = [value for point in points for value in (point.error, point.allowed)]
    exponents = [math.floor(math.log10(value)) for value in values if 0 < value < math.inf] + [-1]
    allowances = [math.log10(point.allowed) for point in points if 0 < point.allowed < math.inf]
    # There is always room beneath the allowance, so that an error within it is seen to be.
    low = math.floor(min(max(min(exponents), _LEAST_DECADE), min(allowances, default=0) - 2))
    high = max(exponents) + 1
    x, y = _scale(0, len(points) - 1, *_PLOT_X), _scale(low, high, *_PLOT_Y)

    def height(value: float) -> int:  # zero lies on the lowest line, and NaN on the highest
        return y(math.log10(max(value, 10.0**low)) if value < math.inf else high)

    marks = [(x(at), height(point.error), point) for at, point in enumerate(points)]
    over = [mark for mark in marks if not mark[2].error <= mark[2].allowed]
    y_ticks = [(y(decade), f"{'≤' * (decade == low)}1e{decade}") for decade in range(low, high + 1)]
    return {
        "marks": marks,
        "over": over,
        "allowance": [(x(at), height(point.allowed)) for at, point in enumerate(points)],
        "y_ticks": y_ticks[:: math.ceil(len(y_ticks) / _MOST_Y_TICKS)],
    }


def _scale(low: float, high: float, start: int, end: int) -> Callable[[float], int]:
    """Return the linear map from values between `low` and `high` to pixels."""

    def position(value: float) -> int:
        return round(start + (end - start) * ((value - low) / (high - low) if high > low else 0.5))

    return position


def _short_count(elements: int) -> str:
    for suffix, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if elements >= 0.9995 * size:  # three digits round this up to 1
            return f"{elements / size:.3g}{suffix}"
    return str(elements)
