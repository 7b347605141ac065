"""`isolate=True`: a trial runs in a child process, and restarts without a case that kills it."""

import multiprocessing
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from conformance import boundary
from conformance.errors import DeviceLost, cause_of_death
from conformance.generator.recipe import Recipe
from conformance.results import Finding, Result
from conformance.search.vouching import leave_parent
from conformance.trial import Trial

_MOST_CRASHES = 8
Run = Callable[[Trial], Result]


def run_isolated(trial: Trial, run: Run) -> Result:
    # A fork takes any kernel along, even one that cannot be pickled, but no device survives it.
    # Windows has none, and on macOS the system's libraries may crash in one.
    is_forked = trial.device == "cpu" and sys.platform == "linux"
    is_forked &= all(each.survives_fork for each in trial.operator.adapters)
    crashes = list[Finding]()
    result, started = trial.blank_result("crash"), time.perf_counter()
    while len(crashes) <= _MOST_CRASHES:
        fatal = tuple(Recipe.from_id(each.case_id) for each in crashes)
        attempt = replace(trial, fatal=fatal, ends_at_fatal=len(fatal) == _MOST_CRASHES)
        if trial.time_budget:  # with none left, the example is still judged
            left = trial.time_budget - (time.perf_counter() - started) * bool(crashes)
            attempt = replace(attempt, time_budget=max(left, 1e-3))
        ended = _in_child(attempt, run, is_forked)
        if ended is None:
            is_forked = False
            continue
        if isinstance(ended, Result):
            result = ended
            break
        is_new = ended.case_id and all(ended.case_id != each.case_id for each in crashes)
        if not is_new:  # leaving that case out does not help
            crashes = crashes or [ended]
            break
        crashes.append(ended)
    if crashes:
        result.verdict, result.findings = "crash", crashes + result.findings
    result.seconds = time.perf_counter() - started
    return result


def _in_child(trial: Trial, run: Run, is_forked: bool) -> Result | Finding | None:
    """None if the kernel's thread pool will not run in a fork, which it says by SIGTERM."""
    processes: Any = multiprocessing.get_context("fork" if is_forked else "spawn")
    reader, writer = processes.Pipe(duplex=False)
    bare = replace(trial, on_case=None)
    child = processes.Process(
        target=_serve, args=(bare if is_forked else cloudpickle.dumps(bare), run, writer)
    )
    child.start()
    writer.close()
    case_id = case = cause = ""
    try:
        with suppress(EOFError):
            while not isinstance(message := cloudpickle.loads(reader.recv_bytes()), Result):
                if isinstance(message, DeviceLost):
                    cause = f"The kernel left its device unusable: {message}"
                elif isinstance(message, Exception):
                    raise message
                elif message is None:
                    boundary.tell_listeners()
                else:
                    case_id, case = message
                    if trial.on_case:
                        trial.on_case(case_id, case)
            return message
        child.join()
        if is_forked and child.exitcode == -signal.SIGTERM:
            return None
        cause = cause or f"The process {cause_of_death(child.exitcode)}."
        return Finding("crash", cause, case=case, case_id=case_id)
    finally:
        child.kill()
        child.join()


def _serve(given: Trial | bytes, run: Run, writer: Connection) -> None:
    def send(*message: Any) -> None:
        writer.send_bytes(cloudpickle.dumps(message[0] if len(message) == 1 else message or None))

    if isinstance(given, Trial):
        leave_parent()
    boundary.listeners.append(send)
    try:
        trial = given if isinstance(given, Trial) else cloudpickle.loads(given)
        send(run(replace(trial, on_case=send)))
    except Exception as error:  # it is raised again in the parent
        error.add_note(traceback.format_exc())
        send(error)
