"""The time that a trial may take, and its progress on a terminal."""

import math
import sys
import time

from conformance.results import Finding
from conformance.trial import Trial

QUIET_SECONDS = 2.0
_CLEAR_LINE = "\r\033[K"


class Clock:
    def __init__(self, trial: Trial) -> None:
        self._title, self._budget = " ".join(trial.cell), trial.time_budget or math.inf
        self._started, self._cases, self._is_shown = time.perf_counter(), 0, False
        self._unshown: list[str] = []
        self.activity = "checking"
        self.has_cut = False  # something was left out for want of time

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def is_over(self) -> bool:
        """Whoever asks then leaves something out."""
        self.has_cut = self.seconds > self._budget
        return self.has_cut

    def tick(self) -> None:
        self._cases += 1
        self._show()

    def announce(self, finding: Finding) -> None:
        if self.activity == "checking":
            self._unshown.append(f"found in {self._title}, {finding.check}: {finding.message}\n")
            self._show()

    def close(self) -> None:
        if self._is_shown:
            print(end=_CLEAR_LINE, file=sys.stderr, flush=True)

    def _show(self) -> None:
        if self.seconds > QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            line = f"{self.activity} {self._title}: case {self._cases}, {self.seconds:.0f} s"
            print(_CLEAR_LINE, *self._unshown, line, sep="", end="", file=sys.stderr, flush=True)
            self._is_shown, self._unshown = True, []
