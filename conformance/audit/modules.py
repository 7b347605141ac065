"""The innermost module whose gradient does not fit its forward."""

from dataclasses import replace

from torch import nn

from conformance import policy
from conformance.audit.calls import Call
from conformance.audit.escapes import Escapes, Visit
from conformance.audit.judgement import Declaration, blame_declaration, declared, with_known
from conformance.audit.rulings import ruled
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


def is_written(module: nn.Module) -> bool:
    """Whether its forward is not torch's own."""
    return bool(package_of(getattr(module.forward, "__globals__", {"__name__": "compiled"})))


def suspects(root: nn.Module, call: Call) -> list[list[Visit]]:
    """The calls in which values leave autograd, innermost first, with those of one kind together.

    Raises `Raised` if the model's forward cannot be repeated.
    """
    if not any(map(is_written, root.modules())):
        return []
    device = device_among([*tensors_among((call.args, call.kwargs)), *nn.Module.parameters(root)])
    cast = autocast_to(call.autocast, device)
    escapes = Escapes()
    with isolated(device, [root]), tensors_kept([*nn.Module.buffers(root)]), without_collectives():
        args, kwargs = call.cloned_arguments()
        with users_code(Stage.FORWARD, device), run_eagerly(), cast, escapes.watching(root):
            root(*args, **kwargs)
    return list(escapes.found.values())


def judge_module(call: Call, places: list[str], declaration: Declaration, trial: Trial) -> Result:
    """Only its gradient is in question. How its stock operators round is torch's affair."""
    where = f"Values leave autograd at {', '.join(places)}."
    others = [each for each in CHECKS if each != "gradient"]
    try:
        own = declared(trial, call, declaration)
        # That profile measures the resolution on the example itself, however large.
        own = replace(
            own, example_only=True, modes=(), profile="large", allow=(*trial.allow, *others)
        )
        result = replace(run_trial(own), profile=trial.profile)
    except UsageError as error:
        blame_declaration(trial, declaration, error)
        result = replace(trial.blank_result("skipped"), notes=[f"{error}."])
    result.allow = list(trial.allow)
    waived = [each for each in result.waived if each.check not in others]
    if len(waived) < len(result.waived):
        result = ruled(replace(result, waived=waived), Fact.BESIDE_GRADIENT) or result
    for finding in result.findings:
        finding.message = f"{where} {finding.message}"
    if not result.findings:
        result.notes.insert(0, where)
    if result.verdict in policy.UNJUDGED:
        result = ruled(result, Fact.UNJUDGED_MODULE) or result
    return with_known(result, trial)
