"""A guessed call may be invalid, and compiled code seldom checks. So a fork tries it first."""

import faulthandler
import multiprocessing
import os

import torch

from conformance import boundary
from conformance.execution.observation import observe
from conformance.facts import Fact
from conformance.generator.case import Case
from conformance.judging.case_result import Failure
from conformance.judging.context import Context

_PATIENCE = 20  # seconds
_FATAL = Failure("forward", "", "The kernel crashes or hangs", facts=Fact.KILLS_CHILD)
_ADVICE = "nothing can vouch for this guess; pass `reference=` or `isolate=True`"
_UNVOUCHED = Failure("forward", "", _ADVICE, facts=Fact.UNSAFE)


class Voucher:
    """For a kernel that writes through raw pointers."""

    def __init__(self, example: Case) -> None:
        self._example = example
        self._forks_work: bool | None = None  # some thread pools refuse to run in one
        self._doubts: dict[object, Failure | None] = {}

    def doubt(self, context: Context, case: Case, guess: object) -> Failure | None:
        """Why the kernel must not get this case. One case answers for all that share its guess."""
        if self._forks_work is None:
            self._forks_work = context.device == "cpu" and _survives(context, self._example)
        if not self._forks_work:
            return None if context.has_reference else _UNVOUCHED
        if guess not in self._doubts:
            self._doubts[guess] = None if _survives(context, case) else _FATAL
        return self._doubts[guess]


def _survives(context: Context, case: Case) -> bool:
    child = multiprocessing.get_context("fork").Process(target=_run, args=(context, case))
    child.start()
    child.join(_PATIENCE)
    has_ended = child.exitcode is not None and child.exitcode >= 0
    child.kill()
    return has_ended


def leave_parent() -> None:
    """A forked child has none of its parent's threads, and must not write to its crash record."""
    torch.set_num_threads(1)
    faulthandler.disable()
    boundary.listeners.clear()


def _run(context: Context, case: Case) -> None:
    leave_parent()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # its last words would only alarm
    observe(context.kernel(case), case)
