"""`conformance.record`, the way into an audit from Python."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from conformance import trial as trial_module
from conformance.api import listed, validate_options
from conformance.audit.combining import in_report_order
from conformance.audit.declaration_text import GivenDeclarations
from conformance.audit.examination import Examination
from conformance.audit.step_recorder import StepRecorder
from conformance.errors import UsageError
from conformance.execution.isolation import ONE_AT_A_TIME
from conformance.modes import parse_modes
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.results import Outcome
from conformance.settings import load_settings


class Recording:
    """The calls that `record` has seen."""

    def __init__(self, recorder: StepRecorder) -> None:
        self._recorder, self._is_open = recorder, True

    @property
    def memory(self) -> int:
        """Return the bytes of the tensors that it has copied."""
        return self._recorder.budget.used

    def check(
        self,
        *,
        declarations: GivenDeclarations | None = None,
        order: int = 1,
        tf32: bool = False,
        allow: Iterable[str] | str = (),
        profile: str = "default",
        seed: int = 0,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        huge_offsets: bool = False,
        strict: bool = False,
        time_budget: float | None = None,
        isolate: bool | None = None,
        modes: Iterable[str] | str | None = None,
    ) -> Outcome:
        """Judge each recorded kernel. The project's known failures and declarations apply.

        Args:
            declarations: By kernel name, the text that a finding offered, or those arguments.
            time_budget: Seconds for each search. The other arguments are as in `check`.
        """
        if self._is_open:
            raise UsageError("call `check` after the `with` block of the recording")
        if order not in (1, 2):
            raise UsageError(f"order must be 1 or 2, not {order!r}")
        allow = tuple(listed(allow))
        validate_options(allow, profile, seed, memory_budget, time_budget)
        examination = Examination(
            self._recorder,
            load_settings(Namespace()),
            trial_module.supervisor,
            declarations,
            {"order": order, "tf32": tf32},
            allow=allow,
            profile=profile,
            seed=seed,
            memory_budget=memory_budget,
            huge_offsets=huge_offsets,
            strict=strict,
            time_budget=time_budget,
            isolate=isolate,
            modes=parse_modes(modes),
        )
        with ONE_AT_A_TIME:
            return Outcome(in_report_order(list(examination.results())))


@contextmanager
def record(
    model: nn.Module | None = None, *, memory_budget: int = DEFAULT_MEMORY_BUDGET
) -> Iterator[Recording]:
    """Record the hand-written backwards that run in the block, for `Recording.check`.

    Args:
        model: Paths start here. By default they start at each outermost module that is called.
        memory_budget: Bytes, for the copies of the calls that are kept.
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise UsageError(f"the model must be an nn.Module, not {type(model).__name__}")
    validate_options((), "default", 0, memory_budget, None)
    recording = Recording(StepRecorder(memory_budget, model))
    try:
        with recording._recorder.active():
            yield recording
    finally:
        recording._is_open = False
