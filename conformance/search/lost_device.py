"""What is left of a trial whose kernel has made its device unusable."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from conformance.crashes import lost_device
from conformance.devices import is_available, was_available
from conformance.errors import DeviceLost
from conformance.generator.layouts import MISALIGNED
from conformance.generator.recipe import Recipe
from conformance.results import Finding, Result
from conformance.trial import Trial

_culprits: dict[str, str] = {}  # by device, the words for the call that has lost it


@contextmanager
def naming_the_case(trial: Trial, searches: Sequence[Result]) -> Iterator[Trial]:
    """Yield a trial that notes each case, and give any `DeviceLost` a result that names the last.

    `searches` are the results that the block is filling in.
    """
    running = Finding("crash", "")

    def on_case(case_id: str, case: str) -> None:
        running.case_id, running.case = case_id, case
        if trial.on_case:
            trial.on_case(case_id, case)

    try:
        yield replace(trial, on_case=on_case)
    except DeviceLost as lost:
        lost.args = (f"{lost}{_alignment_sentence(running.case_id)}",)
        lost.result = result_of_loss(trial, lost, running, searches)
        raise


def result_of_loss(
    trial: Trial, lost: DeviceLost, running: Finding | None = None, searches: Sequence[Result] = ()
) -> Result:
    """Return a crash on the running case, with all that the searches had found before it."""
    crash = replace(running or Finding("crash", ""), message=lost_device(lost))
    _culprits[trial.device] = " on ".join(filter(None, [f"`{trial.operator.name}`", crash.case]))
    result = replace(trial.blank_result("crash"), findings=[crash], tried=1)
    for search in searches:
        result.findings += search.findings
        result.waived += search.waived
        result.tried += search.tried
        result.judged += search.judged
    result.notes.append("The search ended there. In a child process (`isolate`), it would go on.")
    return result


def raise_if_lost_earlier(trial: Trial) -> None:
    """Raise `DeviceLost` if the trial's device has worked in this process, and no longer does."""
    if is_available(trial.device) or not was_available(trial.device):
        return
    culprit = _culprits.get(trial.device, "an earlier error")
    lost = DeviceLost(f"{trial.device} is unusable in this process, after {culprit}")
    lost.result = replace(trial.blank_result("inconclusive"), notes=[f"Not checked: {lost}."])
    raise lost


def _alignment_sentence(case_id: str) -> str:
    choices = Recipe.from_id(case_id).choices if case_id else {}
    tensors = [name.partition(" of ")[2] for name, label in choices.items() if label == MISALIGNED]
    if not tensors:
        return ""
    return (
        f". In this case {' and '.join(tensors)} starts at an address that is no multiple of "
        "16 bytes, as a slice may. `.contiguous()` keeps that address, and `.clone()` does not."
    )
