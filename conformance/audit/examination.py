"""From a recording to results: its kernels, what it could not see, and then its modules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from conformance import policy
from conformance.api import listed, validate_options
from conformance.audit.callers import unwrapped
from conformance.audit.calls import Call, Caller, Cell, Kernel
from conformance.audit.escapes import Visit
from conformance.audit.judgement import judge_kernel
from conformance.audit.kept import objects_kept
from conformance.audit.modules import is_written, judge_module, suspects
from conformance.audit.recorder import Recorder
from conformance.boundary import Raised
from conformance.declaration.operator import Operator
from conformance.errors import one_line
from conformance.execution.collectives import largest_group
from conformance.execution.isolation import training_as
from conformance.results import CONTEXT, Result
from conformance.trees import tensors_among
from conformance.trial import Supervisor, Trial

_COLLECTIVE = "It calls a collective, so it cannot be checked on one rank alone; see `on_ranks`."


@dataclass
class Examination:
    recorder: Recorder
    supervisor: Supervisor
    declarations: Mapping[str, Mapping[str, Any]]  # by name
    options: Mapping[str, Any] = field(default_factory=dict)  # of every `Trial`
    shared: Mapping[str, Any] = field(default_factory=dict)  # of every declaration
    # The callers of what is wrong, or is declared to be: no module around them can be judged.
    _excused: dict[Caller, str] = field(default_factory=dict)

    def results(self) -> Iterator[Result]:
        recorder = self.recorder
        for cell, kernel in recorder.kernels.items():
            yield from self._kernel(cell, kernel)
        for cell, unseen in recorder.unseen.items():
            locations = [self._locate(each, unseen.place) for each in unseen.callers]
            yield from self._listed(cell, unseen.reason, [each for each in locations if each])
        for root, call in recorder.roots.items():
            with training_as(call.training), objects_kept((call.args, call.kwargs)):
                results = list(self._modules(root, call))
            yield from results
        yield from self._gaps()

    def _gaps(self) -> Iterator[Result]:
        model, errors = self.recorder.model, self.recorder.shield.errors
        root = None if model is None else unwrapped(model)
        if root is not None and root not in self.recorder.roots and is_written(root):
            why = "The step did not call it as `model(...)`, so only its parts were checked."
            yield from self._listed(
                self._cell(root, Call(root, (), {}, None, Caller()), root), why, []
            )
        if notes := [f"A call could not be recorded: {each}" for each in errors]:
            cell = Cell("the recording", "cpu", torch.float32)
            yield from self._run(
                cell, lambda t: replace(t.blank_result("inconclusive"), notes=notes)
            )

    def _kernel(self, cell: Cell, kernel: Kernel) -> list[Result]:
        calls = [e for group in kernel.groups.values() for e in group.kept if e.is_complete]
        if any(largest_group(partial(each.repeat, cell.device)) > 1 for each in calls):
            locations = [self._locate(each, kernel.place) for each in kernel.callers]
            return self._listed(cell, _COLLECTIVE, locations)
        judge = partial(judge_kernel, kernel, self._declaration(cell.name), self._locate)
        with objects_kept([(each.args, each.kwargs) for each in calls]):
            return self._judged(cell, judge, list(kernel.callers))

    def _modules(self, root: nn.Module, call: Call) -> Iterator[Result]:
        try:
            kinds = suspects(root, call)
        except Raised as raised:
            why = f"Its modules were not checked: a second forward raises {one_line(raised.error)}"
            yield from self._listed(self._cell(root, call, root), why, [])
            return
        for visits in kinds:
            yield from self._module(visits, call.autocast)

    def _module(self, visits: list[Visit], autocast: Any) -> list[Result]:
        module, places = visits[0].module, list(visits[0].escapes)
        callers = list(dict.fromkeys(self.recorder.callers.of(each.module) for each in visits))
        call = Call(module, *visits[0].arguments, autocast, callers[0])
        cell = self._cell(module, call, visits[0].kind)
        locations = list(dict.fromkeys(self._locate(each, places[0]) for each in callers))
        inside = {self.recorder.callers.of(each) for each in module.modules()}
        if names := [name for caller, name in self._excused.items() if caller in inside]:
            why = f"Values leave autograd at {', '.join(places)}, but `{names[0]}` inside it has "
            return self._listed(cell, why + "a wrong or a declared gradient already.", locations)

        def judge(trial: Trial) -> Result:
            result = judge_module(call, places, self._declaration(cell.name), trial)
            return replace(result, locations=locations, faulty_locations=len(result.findings[:1]))

        return self._judged(cell, judge, callers)

    def _cell(self, module: nn.Module, call: Call, identity: Any) -> Cell:
        tensors = [*tensors_among((call.args, call.kwargs)), *nn.Module.parameters(module)]
        return Cell.of(self.recorder.name_for(identity, type(module).__name__), tensors)

    def _declaration(self, name: str) -> dict[str, Any]:
        own = {k: v for k, v in self.declarations.get(name, {}).items() if k != "allow"}
        return {**self.shared, **own}

    def _judged(
        self, cell: Cell, judge: Callable[[Trial], Result], callers: list[Caller]
    ) -> list[Result]:
        def noting_typos(trial: Trial) -> Result:
            result, names = judge(trial), {each.name for each in self.recorder.kernels}
            for name in get_close_matches(cell.name, self.declarations.keys() - names, n=1):
                if result.findings and cell.name not in self.declarations:
                    result.notes.append(f"The declaration of `{name}` may be meant for it.")
            return result

        results = self._run(cell, noting_typos)
        findings = [e for each in results for e in (*each.findings, *each.known, *each.waived)]
        is_declared = {"surrogate", "approximate"} & self._declaration(cell.name).keys()
        is_crashed = any(each.verdict in policy.FAILING and not each.judged for each in results)
        is_wrong = any(each.check in ("gradient", CONTEXT) for each in findings)
        if is_declared or is_crashed or is_wrong:
            self._excused |= dict.fromkeys(callers, cell.name)
        return results

    def _listed(self, cell: Cell, why: str, locations: list[str]) -> list[Result]:
        return self._run(
            cell, lambda t: replace(t.blank_result("skipped"), notes=[why], locations=locations)
        )

    def _run(self, cell: Cell, judge: Callable[[Trial], Result]) -> list[Result]:
        """A supervisor sees one trial for each result. `judge` declares the calls behind it."""
        operator = Operator(cell.name, judge, domain=lambda _: {})
        trial = Trial(operator, cell.device, cell.dtype, run=judge, **self.options)
        allow = (*trial.allow, *listed(self.declarations.get(cell.name, {}).get("allow", ())))
        validate_options(allow, trial.profile, trial.seed, trial.memory_budget, trial.time_budget)
        return self.supervisor([replace(trial, allow=allow)])

    @cached_property
    def _roots(self) -> set[str]:
        return {e.root for each in self.recorder.kernels.values() for e in each.callers if e.path}

    def _locate(self, caller: Caller, place: str) -> str:
        """Paths start with their model's class only where there are several models."""
        is_shown = len(self._roots) > 1 or not caller.path
        path = ".".join(filter(None, [caller.root if is_shown else "", caller.path]))
        return f"{path} {place}".lstrip() if path or place else ""
