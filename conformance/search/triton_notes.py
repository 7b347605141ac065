"""What a result says of the Triton kernels that it rests on."""

import sys

from conformance.checks.case_result import CaseLog
from conformance.execution.launches.emulation import is_emulating
from conformance.execution.launches.launch_log import state
from conformance.results import Result
from conformance.trial import Trial

_NONE_LAUNCHED = "The kernel's code has Triton kernels, and launched none of them."
_EMULATE = (
    "If it takes them only on a GPU, call `conformance.emulate_cuda()` before importing it, or "
    "pass `--emulate-cuda`."
)
_OTHER_EXAMPLE = "Give an example that reaches them, or check the fallback function itself."


def describe_launches(trial: Trial, result: Result, log: CaseLog) -> str:
    """Add the notes and counts, and return why it is no pass if nothing was launched."""
    discovered = trial.operator.discovered
    result.specialisations = counts = state.specialisations.counts if state.specialisations else {}
    if is_emulating():
        log.note("CUDA was emulated on the CPU. Nothing ran on a GPU.")
    if discovered.is_interpreted and counts:
        log.note(f"Triton {sys.modules['triton'].__version__} was interpreted on the CPU.")
    if not discovered.has_idle_triton or counts:
        return ""
    may_emulate = trial.device == "cpu" and not is_emulating()
    return f"{_NONE_LAUNCHED} {_EMULATE if may_emulate else _OTHER_EXAMPLE}"
