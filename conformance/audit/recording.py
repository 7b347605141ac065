"""The ways into an audit: `conformance.record`, and `Audit` for the command and the plugin."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

from conformance import trial as trial_module
from conformance.api import listed, validate_options
from conformance.audit.combining import in_report_order
from conformance.audit.declaration_text import GivenDeclarations, read_declarations
from conformance.audit.examination import Examination
from conformance.audit.step_recorder import StepRecorder
from conformance.errors import UsageError
from conformance.execution.isolation import ONE_AT_A_TIME
from conformance.known_failures import KnownFailure, known_failures_of, with_known_failures
from conformance.modes import parse_modes
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.results import AUDIT, Outcome, Result
from conformance.search.trials import run_trial
from conformance.settings import Settings, load_settings
from conformance.trial import Supervisor, Trial


class Audit:
    """One audit, which first records a step and then judges what that called."""

    def __init__(
        self, memory_budget: int | None, model: nn.Module | None = None, checks_modules: bool = True
    ) -> None:
        self._recorder = StepRecorder(model, memory_budget or DEFAULT_MEMORY_BUDGET, checks_modules)

    @property
    def memory(self) -> int:
        return self._recorder.budget.used

    def recording(self, on_step: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        """Record the calls in a `with` block, and call `on_step` after each outermost backward."""
        return self._recorder.active(on_step)

    def results(
        self,
        settings: Settings,
        supervisor: Supervisor | None = None,
        declarations: GivenDeclarations | None = None,
        common_declaration: Mapping[str, Any] | None = None,
        **trial_options: Any,
    ) -> Iterator[Result]:
        """Read the project's files, and return an iterator that judges one kernel at a time."""
        return Examination(
            self._recorder,
            supervisor or partial(_run_without_pytest, settings, known_failures_of(settings)),
            read_declarations(settings, declarations or {}),
            common_declaration or {},
            trial_options,
        ).results()


def _run_without_pytest(
    settings: Settings, known: list[KnownFailure], trials: list[Trial]
) -> list[Result]:
    """Run the selected trials under the project's settings, as the pytest plugin would."""
    selected = [settings.applied_to(trial) for trial in trials if settings.selects(*trial.cell[1:])]
    results = [run_trial(with_known_failures(trial, known, AUDIT)) for trial in selected]
    for result in results:
        result.source = AUDIT
    return results


class Recording:
    """The calls that `record` has seen."""

    def __init__(self, audit: Audit) -> None:
        self._audit, self._is_open = audit, True

    @property
    def memory(self) -> int:
        """Return the bytes of the tensors that it has copied."""
        return self._audit.memory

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
        results = self._audit.results(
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
            return Outcome(in_report_order(list(results)))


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
    audit = Audit(memory_budget, model)
    recording = Recording(audit)
    try:
        with audit.recording():
            yield recording
    finally:
        recording._is_open = False
