"""A guessed call may be invalid, and compiled code seldom checks. So a fork tries it first."""

import faulthandler
import multiprocessing

import torch

from conformance import boundary
from conformance.execution.observation import observe
from conformance.generator.case import Case
from conformance.judging.case_result import Refused
from conformance.judging.context import Context

_PATIENCE = 60  # seconds


def doubt(context: Context, case: Case) -> Refused | None:
    """Why a kernel that writes through raw pointers must not be given this guess."""
    if context.device != "cpu":  # a device does not survive a fork
        return None if context.has_reference else Refused("no reference can vouch for this guess")
    child = multiprocessing.get_context("fork").Process(target=_run, args=(context, case))
    child.start()
    child.join(_PATIENCE)
    has_died = child.exitcode is None or child.exitcode < 0
    child.kill()
    return Refused("the kernel crashes or hangs on this guess") if has_died else None


def leave_parent() -> None:
    """A forked child has none of its parent's threads, and must not write to its crash record."""
    torch.set_num_threads(1)
    faulthandler.disable()
    boundary.listeners.clear()


def _run(context: Context, case: Case) -> None:
    leave_parent()
    observe(context.kernel(case), case)
