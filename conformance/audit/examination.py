"""From a recording to results: its step, its kernels, what cannot run alone, and its modules."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from conformance import policy
from conformance.api import listed, validate_options
from conformance.audit.callers import unwrapped
from conformance.audit.declaration_text import GivenDeclarations, read_declarations
from conformance.audit.kernel_result import DeclaredArguments, apply_rule, finished, judge_kernel
from conformance.audit.modules import ModuleCall, calls_with_escapes, has_own_forward, judge_module
from conformance.audit.recorded_calls import AuditKey, Caller, RecordedCall, RecordedKernel
from conformance.audit.step_checks import StepChecks
from conformance.audit.step_recorder import StepRecorder
from conformance.boundary import Raised
from conformance.declaration.operator import Operator
from conformance.devices import device_among, is_available
from conformance.errors import one_line
from conformance.execution.collectives import largest_group
from conformance.execution.isolation import SavedState, objects_within, training_as
from conformance.facts import Fact
from conformance.known_failures import known_failures_of, with_known_failures
from conformance.results import AUDIT, CONTEXT, THE_STEP, Result, Verdict
from conformance.search.lost_device import raise_if_lost_earlier
from conformance.search.trials import run_to_the_end, run_trial
from conformance.settings import Settings
from conformance.trees import tensors_among
from conformance.trial import Supervisor, Trial

_COLLECTIVE = "It calls a collective, so it cannot be checked on one rank alone; see `on_ranks`."
_NOT_CALLED = "The step did not call it as `model(...)`, so only its parts were checked."
_EAGER = (
    "Compiled regions ran eagerly, so that their kernels were seen. The compiler was not checked."
)
_RECORDING = "the recording"

_Judge = Callable[[Trial], Result]


class Examination:
    """The judging of one recording. A method returns no result if the settings leave it out."""

    def __init__(
        self,
        recorder: StepRecorder,
        settings: Settings,
        supervisor: Supervisor | None = None,
        declarations: GivenDeclarations | None = None,
        common_declaration: DeclaredArguments | None = None,
        is_command: bool = False,
        **trial_options: Any,
    ) -> None:
        self.recorder, self._settings, self._supervisor = recorder, settings, supervisor
        self._is_command = is_command
        self._known = [] if supervisor else known_failures_of(settings)
        self.declarations = read_declarations(settings, declarations or {})
        self.common_declaration, self.trial_options = common_declaration or {}, trial_options
        # For each caller of a gradient that is wrong, or declared to be, that gradient's name.
        # No module around such a caller can be judged.
        self._untrue_gradients: dict[Caller, str] = {}

    def results(self) -> Iterator[Result]:
        """Yield the step's result, and one for each kernel, unseen backward and suspect module.

        A block with no optimizer step may be there for its kernels alone. The step then has a
        result only if there is something to say of it, or nothing else to judge.
        """
        recorder, is_suite = self.recorder, self.recorder.is_suite
        checks = StepChecks(recorder.step, recorder.rank_record, has_script=not is_suite)
        has_news = checks.has_anything_to_say or recorder.has_met_compiled_code
        is_due = recorder.rank_record.step_count or self._is_command or (has_news and not is_suite)
        if is_due:
            yield from self._examine_step(checks)
        verdicts = set()
        for result in self._of_kernels_and_modules():
            verdicts.add(result.verdict)
            yield result
        if not (is_due or is_suite) and verdicts <= {"skipped"}:
            yield from self._examine_step(checks)

    def _of_kernels_and_modules(self) -> Iterator[Result]:
        recorder = self.recorder
        for key, kernel in recorder.kernels.items():
            yield from self._examine_kernel(key, kernel)
        for key, code in recorder.uncallable.items():
            locations = [self._locate(caller, code.place) for caller in code.callers]
            yield from self._unjudged(
                key, [code.reason], [*filter(None, locations)], "inconclusive"
            )
        for root, call in recorder.roots.items():
            if not is_available(device_among([*nn.Module.parameters(root)])):
                continue  # a kernel has lost it
            # The model is as it was again before the caller gets a result.
            with training_as(call.training), SavedState(objects_within(call.arguments)):
                results = list(self._examine_root(root, call))
            yield from results
        if recorder.model is not None:
            model = unwrapped(recorder.model)
            if model not in recorder.roots and has_own_forward(model):
                yield from self._unjudged(self._key_of(model, (), model), [_NOT_CALLED])
        if notes := [f"A call could not be recorded: {text}" for text in recorder.errors.messages]:
            key = AuditKey(_RECORDING, "cpu", torch.float32)
            yield from self._unjudged(key, notes, verdict="inconclusive")

    def _examine_step(self, checks: StepChecks) -> list[Result]:
        def judge(trial: Trial) -> Result:
            result = finished(checks.result(trial), trial)
            if self.recorder.has_met_compiled_code:
                result.remarks.append(_EAGER)
            return result

        return self._supervised(AuditKey(THE_STEP, self.recorder.step.device, torch.float32), judge)

    def _examine_kernel(self, key: AuditKey, kernel: RecordedKernel) -> list[Result]:
        calls = kernel.complete_calls
        has_step = bool(self.recorder.rank_record.step_count) or not self.recorder.is_suite
        declaration = self._declaration(key.name)

        def judge(trial: Trial) -> Result:
            raise_if_lost_earlier(trial)
            if any(largest_group(partial(call.repeat, key.device)) > 1 for call in calls):
                locations = [self._locate(caller, kernel.place) for caller in kernel.callers]
                blank = trial.blank_result("inconclusive")
                return replace(blank, notes=[_COLLECTIVE], locations=locations)
            result = judge_kernel(kernel, declaration, self._locate, has_step, trial)
            is_refused = result.verdict == "unsupported"  # though it has run in the step
            return replace(result, verdict="inconclusive") if is_refused else result

        with SavedState(objects_within([call.arguments for call in calls])):
            return self._judged(key, judge, list(kernel.callers))

    def _examine_root(self, root: nn.Module, call: RecordedCall) -> Iterator[Result]:
        """Yield a result for each kind of module inside `root` in which values leave autograd."""
        try:
            kinds = calls_with_escapes(root, call)
        except Raised as raised:
            why = f"Its modules were not checked: a second forward raises {one_line(raised.error)}"
            yield from self._unjudged(self._key_of(root, call.arguments, root), [why])
            return
        for module_calls in kinds:
            yield from self._examine_modules(module_calls, call.autocast)

    def _examine_modules(self, calls: list[ModuleCall], autocast: Any) -> list[Result]:
        """Judge the first of the calls of one kind of module, which stands for them all."""
        first, caller_of = calls[0], self.recorder.callers.of
        places = list(first.escapes)
        callers = list(dict.fromkeys(caller_of(call.module) for call in calls))
        key = self._key_of(first.module, first.arguments, first.kind)
        locations = list(dict.fromkeys(self._locate(caller, places[0]) for caller in callers))
        inside = set(map(caller_of, first.module.modules()))
        if names := [name for caller, name in self._untrue_gradients.items() if caller in inside]:
            why = (
                f"Values leave autograd at {', '.join(places)}, but `{names[0]}` inside it has "
                "a wrong or a declared gradient already."
            )
            return self._unjudged(key, [why], locations)

        def judge(trial: Trial) -> Result:
            call = RecordedCall(first.module, first.arguments, autocast, callers[0])
            result = judge_module(call, places, self._declaration(key.name), trial)
            faulty = 1 if result.findings else 0
            return replace(result, locations=locations, faulty_locations=faulty, family="module")

        return self._judged(key, judge, callers)

    def _key_of(self, module: nn.Module, arguments: Any, identity: Hashable) -> AuditKey:
        tensors = [*tensors_among(arguments), *nn.Module.parameters(module)]
        return AuditKey.of(self.recorder.unique_name(identity, type(module).__name__), tensors)

    def _declaration(self, name: str) -> DeclaredArguments:
        arguments = {**self.common_declaration, **self.declarations.get(name, {})}
        return {key: value for key, value in arguments.items() if key not in ("allow", "unchecked")}

    def _judged(self, key: AuditKey, judge: _Judge, callers: list[Caller]) -> list[Result]:
        """Return what `judge` finds, and remember the callers if the gradient is not true."""
        results = self._supervised(key, judge)
        is_declared = {"surrogate", "approximate"} & self._declaration(key.name).keys()
        if is_declared or any(map(_has_wrong_gradient, results)):
            self._untrue_gradients |= dict.fromkeys(callers, key.name)
        return results

    def _unjudged(
        self,
        key: AuditKey,
        notes: list[str],
        locations: Sequence[str] = (),
        verdict: Verdict = "skipped",
    ) -> list[Result]:
        def explain(trial: Trial) -> Result:
            return replace(trial.blank_result(verdict), notes=notes, locations=list(locations))

        return self._supervised(key, explain)

    def _supervised(self, key: AuditKey, judge: _Judge) -> list[Result]:
        """Run one trial under the project's settings, with `judge` in place of a search."""
        declared = self.declarations.get(key.name, {})

        def run(trial: Trial) -> Result:
            result = run_to_the_end(replace(trial, run=judge))
            result.module_classes = self._classes_along(result.locations)
            if result.verdict == "inconclusive" and key.name not in (THE_STEP, _RECORDING):
                if declared.get("unchecked"):
                    return apply_rule(result, Fact.UNCHECKED) or result
                result.notes.append(f"To accept that, declare `{key.name}` as 'unchecked=True'.")
            if result.findings and key.name not in self.declarations:
                unused = self.declarations.keys() - {other.name for other in self.recorder.kernels}
                for name in get_close_matches(key.name, unused, n=1):
                    result.notes.append(f"The declaration of `{name}` may be meant for it.")
            return result

        placeholder = Operator(key.name, judge, domain=lambda _: {})
        trial = Trial(placeholder, key.device, key.dtype, run=run, **self.trial_options)
        allow = (*trial.allow, *listed(declared.get("allow", ())))
        validate_options(allow, trial.profile, trial.seed, trial.memory_budget, trial.time_budget)
        trial = replace(trial, allow=allow)
        if self._supervisor:
            return self._supervisor([trial])
        if not self._settings.selects(*trial.cell[1:]):
            return []
        trial = with_known_failures(self._settings.applied_to(trial), self._known, AUDIT)
        return [replace(run_trial(trial), source=AUDIT)]

    @cached_property
    def _has_several_models(self) -> bool:
        callers = (caller for kernel in self.recorder.kernels.values() for caller in kernel.callers)
        return len({caller.root for caller in callers if caller.path}) > 1

    @cached_property
    def _classes(self) -> dict[str, str]:
        """Return the name of each module's class, by its path."""
        known = self.recorder.callers.known()
        return {self._path_of(caller): type(unwrapped(module)).__name__ for module, caller in known}

    def _classes_along(self, locations: list[str]) -> dict[str, str]:
        """Return by path the class of each module that calls at these locations, or holds one."""
        paths = [location.rpartition(" ")[0].split(".") for location in locations]
        wanted = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}
        return {path: self._classes[path] for path in sorted(wanted) if path in self._classes}

    def _path_of(self, caller: Caller) -> str:
        """Return a module's path, which begins with its model only if there are several."""
        return caller.name() if self._has_several_models or not caller.path else caller.path

    def _locate(self, caller: Caller, place: str) -> str:
        """Return an entry of `Result.locations`."""
        return f"{self._path_of(caller)} {place}".lstrip()


def _has_wrong_gradient(result: Result) -> bool:
    """Return whether its gradient is wrong, or it failed before any gradient was judged."""
    checks = {finding.check for finding in (*result.findings, *result.known, *result.waived)}
    has_failed_early = result.verdict in policy.FAILING and not result.judged
    return has_failed_early or not checks.isdisjoint(("gradient", CONTEXT))
