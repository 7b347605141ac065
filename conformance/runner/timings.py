"""The serial pass that times catalogue operators, once the workers have gone."""

from collections.abc import Callable

from conformance.errors import one_line
from conformance.results import Result
from conformance.runner.settings import Settings
from conformance.runner.watchdog import Watchdog

QUICK_SIZES = (2**8, 2**12)
SIZES = (2**8, 2**12, 2**16)


def time_results(
    results: list[Result], settings: Settings, progress: Callable[[int, int], None]
) -> None:
    """Add timings in one dtype for each operator and device. A wrong kernel's speed is no news."""
    sound = [r for r in results if not r.source and r.verdict == "pass"]
    if not sound:
        return
    from conformance.catalogue import load_operators
    from conformance.dtypes import dtype_name, parse_dtype
    from conformance.timing import time_operator

    operators = load_operators(settings.catalogues)

    def timed_dtype(op: str) -> str:
        # Chosen from the settings and not the results, so that only one shard times an operator.
        names = [dtype_name(dtype) for dtype in operators[op].dtypes]
        selected = [name for name in names if settings.selects("", name)]
        return "float32" if "float32" in selected else selected[0]

    due = [result for result in sound if result.dtype == timed_dtype(result.op)]
    sizes = QUICK_SIZES if settings.profile == "quick" else SIZES
    watchdog = Watchdog(settings.timeout, None)
    for done, result in enumerate(due, start=1):
        watchdog.restart()
        try:
            dtype = parse_dtype(result.dtype)
            result.timings = time_operator(operators[result.op], result.device, dtype, sizes)
        except Exception as error:
            result.notes.append(f"Not timed: {one_line(error)}")
        finally:
            watchdog.stop()
        progress(done, len(due))
