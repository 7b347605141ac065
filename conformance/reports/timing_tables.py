"""Timings paired with stock torch's, and written in readable units."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from conformance.results import Timing

_BESIDE_A_TIME = ("torch", "ratio", "bandwidth")
_TIME_HEADERS = ("elements", "forward", *_BESIDE_A_TIME, "backward", *_BESIDE_A_TIME)
_HEADERS = (*_TIME_HEADERS, "peak memory", "torch")
_ABSENT = "–"


@dataclass
class TimingPair:
    """The kernel and stock torch at one size."""

    elements: int
    kernel: Timing | None = None
    torch: Timing | None = None

    def columns(self) -> list[str]:
        """Return a text for each of the table's headers."""
        row = [f"{self.elements:,}"]
        for phase in ("forward", "backward"):
            ours, theirs = seconds_of(self.kernel, phase), seconds_of(self.torch, phase)
            ratio = f"{ours / theirs:.2f}×" if ours and theirs else _ABSENT
            moved = getattr(self.kernel, f"{phase}_bytes", None)
            rate = moved / ours / 1000 if moved and ours else None
            bandwidth = _scaled(rate, 1000, ("kB/s", "MB/s", "GB/s", "TB/s"))
            row += [duration(ours), duration(theirs), ratio, bandwidth]
        peaks = [side.peak_bytes if side else None for side in (self.kernel, self.torch)]
        return row + [_scaled(peak, 1024, ("B", "KiB", "MiB", "GiB")) for peak in peaks]


def pair_up(timings: Iterable[Timing]) -> list[TimingPair]:
    """Return one pair for each size, smallest first."""
    pairs: dict[int, TimingPair] = {}
    for timing in timings:
        pair = pairs.setdefault(timing.elements, TimingPair(timing.elements))
        if timing.subject == "torch":
            pair.torch = timing
        else:
            pair.kernel = timing
    return [pairs[elements] for elements in sorted(pairs)]


def timing_table(pairs: list[TimingPair]) -> tuple[list[str], list[list[str]]]:
    """Return headers and rows, without the memory columns if memory was not measured."""
    rows = [pair.columns() for pair in pairs]
    has_memory = any(text != _ABSENT for row in rows for text in row[len(_TIME_HEADERS) :])
    headers = _HEADERS if has_memory else _TIME_HEADERS
    return list(headers), [row[: len(headers)] for row in rows]


def narrow_table(pairs: list[TimingPair], measure: str) -> tuple[list[str], list[list[str]]]:
    """Return headers and rows for one measure alone, which fit a phone."""
    start = _HEADERS.index(measure)
    end = start + 1 + len(_BESIDE_A_TIME)
    rows = [[row[0], *row[start:end]] for row in map(TimingPair.columns, pairs)]
    headers = ["elements", "kernel", *_HEADERS[start + 1 : end]]
    return headers, [row for row in rows if set(row[1:]) != {_ABSENT}]


def seconds_of(timing: Timing | None, phase: str) -> float | None:
    """Return the time of the "forward" or the "backward", if there is a usable one."""
    seconds = getattr(timing, f"{phase}_seconds", None)
    return seconds if seconds is not None and 0 < seconds < math.inf else None


def duration(seconds: float | None) -> str:
    return _scaled(seconds and seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def _scaled(amount: float | None, step: int, units: tuple[str, ...]) -> str:
    if amount is None:
        return _ABSENT
    for unit in units[:-1]:
        if amount < 999.5:  # three digits would round more up to 1000
            return f"{amount:.3g} {unit}"
        amount /= step
    return f"{amount:.3g} {units[-1]}"
