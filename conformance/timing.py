"""The quick timing pass after a run. `gradconform bench` is the thorough one."""

from collections.abc import Callable, Sequence

import torch

from conformance.bench.scaling import CaseScaler
from conformance.bench.workload import NOT_TIMED, NotTimed, time_rounds, timed_dtype, workloads
from conformance.catalogue import load_operators
from conformance.declaration.operator import Operator
from conformance.dtypes import parse_dtype
from conformance.errors import one_line
from conformance.results import Result, Timing
from conformance.runner.watchdog import Watchdog
from conformance.settings import Settings

_QUICK_SIZES, _SIZES = (2**8, 2**12), (2**8, 2**12, 2**16)


def time_results(
    results: list[Result], settings: Settings, on_progress: Callable[[int, int], None]
) -> None:
    """Add timings to results of catalogue operators, in one dtype for each operator and device."""
    operators = load_operators(settings.catalogues)
    due = [
        result for result in results if result.dtype == timed_dtype(operators[result.op], settings)
    ]
    sizes = _QUICK_SIZES if settings.profile == "quick" else _SIZES
    watchdog = Watchdog(settings.timeout, None)
    for done, result in enumerate(due, start=1):
        watchdog.restart()
        try:
            dtype = parse_dtype(result.dtype)
            result.timings = time_operator(operators[result.op], result.device, dtype, sizes)
        except Exception as error:
            result.notes.append(f"{NOT_TIMED}: {one_line(error)}")
        finally:
            watchdog.stop()
        on_progress(done, len(due))


def time_operator(
    operator: Operator,
    device: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    seconds: float = 0.012,
) -> list[Timing]:
    """Time the kernel and its reference for about `seconds` at each size that it takes.

    Raises NotTimed if it takes none of them.
    """
    timings: dict[tuple[int, str], Timing] = {}  # two sizes may lead to the same call
    refusals = []
    scaler = CaseScaler(operator, device, dtype)
    for elements in sizes:
        try:
            with workloads(scaler, elements) as sides:
                time_rounds(sides, seconds)
                timings |= {(side.elements, side.subject): side.timing() for side in sides}
        except NotTimed as refusal:
            refusals.append(refusal)
    if refusals and not timings:
        raise refusals[0]
    return list(timings.values())
