"""Running one trial: in this process or in a child, and then the declarations that it may offer."""

from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import torch

from conformance.boundary import around_trials, our_code
from conformance.devices import has_float64, is_available
from conformance.errors import DeviceLost, UsageError
from conformance.execution.child import CannotStart
from conformance.execution.isolation import ONE_AT_A_TIME
from conformance.execution.launches.addresses import noting_addresses
from conformance.execution.launches.hooks import watch_launches
from conformance.execution.launches.launch_log import Specialisations, launching
from conformance.execution.on_device import on_device
from conformance.execution.private_interfaces import require_graph_interfaces
from conformance.execution.raw_access import BrokenOff, RawAccess
from conformance.explain.offers import offer_declarations
from conformance.plan.budget import Clock
from conformance.results import Result, Verdict
from conformance.search.child_process import run_in_child
from conformance.search.float32_pass import search_with_float32
from conformance.search.lost_device import naming_the_case, raise_if_lost_earlier, result_of_loss
from conformance.search.preparation import first_call, with_first_call
from conformance.trial import Trial


def run_trial(trial: Trial) -> Result:
    """Return the result of checking one operator on one device in one dtype.

    If the device is lost, it raises `DeviceLost`, so that a new process can go on.
    """
    if trial.run:
        return trial.run(replace(trial, run=None))
    watch_launches()
    with ONE_AT_A_TIME, noting_addresses(), ExitStack() as stack:
        for context in around_trials:
            stack.enter_context(context())
        require_graph_interfaces()
        if trial.operator.runs_elsewhere:
            return _run_here(trial)
        may_corrupt_memory = False
        if trial.isolate is None and trial.device == "cpu":
            trial, may_corrupt_memory = _assessed(trial)
        return _run_isolated(trial) if trial.isolate or may_corrupt_memory else _run_here(trial)


def run_to_the_end(trial: Trial) -> Result:
    """Return the trial's result, even if its device is lost. No new process is to go on."""
    try:
        return run_trial(trial)
    except DeviceLost as lost:
        return lost.result or result_of_loss(trial, lost)


def _assessed(trial: Trial) -> tuple[Trial, bool]:
    """Return the trial, and whether it may corrupt memory. The call is broken off before it can."""
    try:
        with our_code(), RawAccess(breaks_off=True).active():
            first = first_call(trial)
    except BrokenOff:
        return trial, True
    except torch.OutOfMemoryError:  # the search will say so
        return trial, False
    return replace(trial, first_call=first), first.may_corrupt_memory


def _run_isolated(trial: Trial) -> Result:
    """Search in a child process if one can take the kernel, and otherwise here, with a note."""
    if trial.operator.discovered.calls_collectives:
        why = "a child would not have its process group"
    else:
        try:
            return run_in_child(trial, _run_here)
        except CannotStart as error:
            if trial.isolate:
                raise UsageError(f"isolate=True cannot take this kernel: {error}") from error
            why = str(error)
    result = _run_here(trial)
    result.notes.append(f"The kernel ran in the caller's own process, since {why}.")
    return result


def _run_here(trial: Trial) -> Result:
    if not is_available(trial.device):
        raise_if_lost_earlier(trial)
        return _unsearched(trial, "skipped", f"There is no {trial.device} device here.")
    if trial.dtype.to_real() == torch.float64 and not has_float64(trial.device):
        return _unsearched(trial, "unsupported", f"The {trial.device} device has no float64.")
    clock = Clock(trial)
    with closing(clock), naming_the_case(trial, clock.results) as trial:
        return _search(trial, clock)


def _search(trial: Trial, clock: Clock) -> Result:
    search = partial(search_with_float32, clock=clock)
    watch_launches()  # a child that is no fork has not done so
    # With this, no autotuner times its configs. Each search then has a count of its own.
    counting = launching(specialisations=Specialisations())
    with our_code(), on_device(trial.device), counting:
        try:
            trial = with_first_call(trial)
            searched = search(trial)
        except torch.OutOfMemoryError:
            return _unsearched(trial, "unsupported", "The device is out of memory for the example.")
        clock.activity = "trying a declaration for"
        with suppress(torch.OutOfMemoryError):
            offer_declarations(trial, searched, search, clock)
    searched.result.seconds = clock.seconds
    return searched.result


def _unsearched(trial: Trial, verdict: Verdict, why: str) -> Result:
    return replace(trial.blank_result(verdict), notes=[why])
