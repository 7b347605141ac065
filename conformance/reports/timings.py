"""Timings paired with stock torch's, and written in readable units."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from conformance.results import Timing

TIMING_HEADERS = (
    "elements",
    "forward",
    "torch",
    "ratio",
    "backward",
    "torch",
    "ratio",
    "peak memory",
    "torch",
)
ABSENT = "–"


@dataclass
class Pair:
    """The kernel and stock torch at one size."""

    elements: int
    kernel: Timing | None = None
    torch: Timing | None = None

    def columns(self) -> list[str]:
        """Text under TIMING_HEADERS."""
        row = [f"{self.elements:,}"]
        for phase in ("forward", "backward"):
            ours, theirs = seconds_of(self.kernel, phase), seconds_of(self.torch, phase)
            ratio = f"{ours / theirs:.2f}×" if ours and theirs else ABSENT
            row += [duration(ours), duration(theirs), ratio]
        sides = (self.kernel, self.torch)
        return row + [memory(side.peak_bytes) if side else ABSENT for side in sides]


def pair_up(timings: Iterable[Timing]) -> list[Pair]:
    """One pair for each size, smallest first."""
    pairs: dict[int, Pair] = {}
    for timing in timings:
        pair = pairs.setdefault(timing.elements, Pair(timing.elements))
        if timing.subject == "torch":
            pair.torch = timing
        else:
            pair.kernel = timing
    return [pairs[elements] for elements in sorted(pairs)]


def timing_table(pairs: list[Pair]) -> tuple[list[str], list[list[str]]]:
    """Headers and rows, without the memory columns when memory was not measured."""
    rows = [pair.columns() for pair in pairs]
    width = None if any(row[-2:] != [ABSENT, ABSENT] for row in rows) else -2
    return list(TIMING_HEADERS[:width]), [row[:width] for row in rows]


def narrow_table(pairs: list[Pair], measure: str) -> tuple[list[str], list[list[str]]]:
    """Headers and rows for one measure alone, which fit a phone. No rows if it was not measured."""
    start = TIMING_HEADERS.index(measure)
    rows = [[row[0], *row[start : start + 3]] for row in map(Pair.columns, pairs)]
    headers = ["elements", "kernel", *TIMING_HEADERS[start + 1 : start + 3]]
    return headers, [row for row in rows if set(row[1:]) != {ABSENT}]


def seconds_of(timing: Timing | None, phase: str) -> float | None:
    """The time of the "forward" or the "backward", if there is a usable one."""
    seconds = getattr(timing, f"{phase}_seconds", None)
    return seconds if seconds is not None and 0 < seconds < math.inf else None


def duration(seconds: float | None) -> str:
    return _scaled(seconds and seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def memory(size: int | None) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB"))


def _scaled(amount: float | None, step: int, units: tuple[str, ...]) -> str:
    if amount is None:
        return ABSENT
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= step
    return f"{amount:.3g} {units[-1]}"
