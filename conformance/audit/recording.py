"""`conformance.record`."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from conformance import trial as trials
from conformance.api import listed, validate_options
from conformance.audit.declaration_text import parse_declaration
from conformance.audit.examination import Examination
from conformance.audit.recorder import Recorder
from conformance.errors import UsageError
from conformance.execution.isolation import ONE_AT_A_TIME
from conformance.modes import parse_modes
from conformance.profiles import DEFAULT_MEMORY_BUDGET
from conformance.results import AUDIT, Outcome, Result
from conformance.runner.audits import completed
from conformance.runner.plan import Plan
from conformance.runner.settings import Settings, load_settings
from conformance.search.run import run_trial
from conformance.trial import Trial


class Recording:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._is_open = recorder, True

    @property
    def memory(self) -> int:
        """The bytes of the tensors that it has copied."""
        return self._recorder.store.held

    def check(
        self,
        *,
        declarations: Mapping[str, str | Mapping[str, Any]] | None = None,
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
        validate_options(listed(allow), profile, seed, memory_budget, time_budget)
        settings = load_settings(Namespace(), Path.cwd(), Path.cwd())
        plan = Plan.of(settings, catalogue=False, dedicated=False)
        options = {
            "allow": tuple(listed(allow)),
            "profile": profile,
            "seed": seed,
            "memory_budget": memory_budget,
            "huge_offsets": huge_offsets,
            "strict": strict,
            "time_budget": time_budget,
            "isolate": isolate,
            "modes": parse_modes(modes),
        }
        examination = Examination(
            self._recorder,
            trials.supervisor or partial(run_here, plan),
            declarations_of(settings, declarations or {}),
            options,
            {"order": order, "tf32": tf32},
        )
        with ONE_AT_A_TIME:
            return Outcome(completed(list(examination.results())))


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
    recorder = Recorder(model, memory_budget, keeps_roots=True)
    recording = Recording(recorder)
    try:
        with recorder.active():
            yield recording
    finally:
        recording._is_open = False


def declarations_of(
    settings: Settings, given: Mapping[str, str | Mapping[str, Any]]
) -> dict[str, Mapping[str, Any]]:
    try:
        stored = {name: parse_declaration(name, text) for name, text in settings.declarations}
    except UsageError as error:
        raise settings.blame("declarations", error) from None
    return stored | {name: parse_declaration(name, each) for name, each in given.items()}


def run_here(plan: Plan, offered: list[Trial]) -> list[Result]:
    """What the pytest plugin does for a test's checks, where there is no pytest."""
    selected = [each for each in offered if plan.settings.selects(*each.cell[1:])]
    results = [run_trial(plan.amended(each, AUDIT)) for each in selected]
    for result in results:
        result.source = AUDIT
    return results
