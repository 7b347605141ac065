"""The result of a module in which values leave autograd, so that its gradient may be wrong."""

from dataclasses import replace

from torch import nn

from conformance import policy
from conformance.audit.escapes import EscapeFinder, ModuleCall
from conformance.audit.kernel_result import (
    DeclaredArguments,
    apply_rule,
    finished,
    raise_if_declared,
    trial_of_call,
)
from conformance.audit.recorded_calls import RecordedCall
from conformance.boundary import Stage, users_code
from conformance.devices import autocast_to, device_among
from conformance.errors import UsageError
from conformance.execution.collectives import without_collectives
from conformance.execution.dispatch import run_eagerly
from conformance.execution.isolation import isolated, tensors_kept
from conformance.facts import Fact
from conformance.inference.source import package_of
from conformance.results import CHECKS, Result
from conformance.search.run import run_trial
from conformance.trees import tensors_among
from conformance.trial import Trial


def has_own_forward(module: nn.Module) -> bool:
    """Return whether its forward is not torch's."""
    return bool(package_of(getattr(module.forward, "__globals__", {"__name__": "compiled"})))


def calls_with_escapes(root: nn.Module, call: RecordedCall) -> list[list[ModuleCall]]:
    """Return the calls in which values leave autograd, innermost first, grouped by kind.

    Raises `Raised` if the model's forward cannot be repeated.
    """
    if not any(map(has_own_forward, root.modules())):
        return []
    device = device_among([*tensors_among(call.arguments), *nn.Module.parameters(root)])
    autocast = autocast_to(call.autocast, device)
    finder = EscapeFinder()
    with isolated(device, [root]), tensors_kept([*nn.Module.buffers(root)]), without_collectives():
        args, kwargs = call.cloned_arguments()
        with users_code(Stage.FORWARD, device), run_eagerly(), autocast, finder.watching(root):
            root(*args, **kwargs)
    return list(finder.by_kind.values())


def judge_module(
    call: RecordedCall, places: list[str], declaration: DeclaredArguments, trial: Trial
) -> Result:
    """Judge only the gradient of one call, since the other checks would test stock torch."""
    where = f"Values leave autograd at {', '.join(places)}."
    other_checks = [check for check in CHECKS if check != "gradient"]
    try:
        own = trial_of_call(trial, call, declaration)
        # The large profile measures the resolution on the example itself, however large.
        own = replace(
            own, example_only=True, modes=(), profile="large", allow=(*trial.allow, *other_checks)
        )
        result = replace(run_trial(own), profile=trial.profile)
    except UsageError as error:
        raise_if_declared(trial, declaration, error)
        result = replace(trial.blank_result("skipped"), notes=[f"{error}."])
    result.allow = list(trial.allow)
    waived = [finding for finding in result.waived if finding.check not in other_checks]
    if len(waived) < len(result.waived):
        result = apply_rule(replace(result, waived=waived), Fact.BESIDE_GRADIENT) or result
    for finding in result.findings:
        finding.message = f"{where} {finding.message}"
    if not result.findings:
        result.notes.insert(0, where)
    if result.verdict in policy.UNJUDGED:
        result = apply_rule(result, Fact.UNJUDGED_MODULE) or result
    return finished(result, trial)
