"""`mutation` and `memory`: what a kernel overwrites, in its tensors and around them."""

from contextlib import suppress

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import CaseResult, Failure, Symptom, result_of
from conformance.checks.evaluation import Evaluation
from conformance.dtypes import is_inexact
from conformance.execution.observation import same_values
from conformance.facts import Fact

_CONSEQUENCE = "Whatever else uses that tensor, such as a skip connection, then goes wrong."


def run(evaluation: Evaluation) -> CaseResult:
    seen, slots, operator = evaluation.seen, evaluation.case.call.slots, evaluation.context.operator
    failures = [
        Failure("memory", name, f"Memory next to `{name}` is overwritten", Symptom.MARGIN)
        for name in dict.fromkeys(seen.written_around)
    ]
    for stage, side, target, shape in {each.target: each for each in seen.overruns}.values():
        tensor = f"the gradient of `{target}`" if target in slots else f"`{target}`"
        tensor = tensor if target else f"a tensor of shape {shape} that it allocates"
        symptom = Symptom.FORWARD_OVERRUN if stage is Stage.FORWARD else Symptom.OTHER
        claim = f"The {stage} overwrites memory {side} {tensor}"
        failures.append(Failure("memory", target, claim, symptom))
    asked = Fact.of(ASKED_TO_OVERWRITE=evaluation.case.call.asks_to_overwrite)
    is_in_place = operator.contract and operator.contract.in_place is operator.implementation
    for name in seen.written_in_forward:
        if not (is_in_place and name in seen.returned):
            claim, facts = f"The forward overwrites `{name}`", _role(evaluation, name) | asked
            failures.append(Failure("mutation", name, claim, Symptom.FORWARD_WRITES, facts=facts))
    for name in seen.written_in_backward:
        shown = f"`{name}`" if name in slots or name in seen.tracked else name
        claim = f"The backward overwrites {shown}"
        facts = asked | Fact.of(BUFFER=name in slots and slots[name].role == "buffer")
        failures.append(
            Failure("mutation", name, claim, Symptom.BACKWARD_WRITES, _CONSEQUENCE, facts=facts)
        )
    return result_of(failures)


def _role(evaluation: Evaluation, name: str) -> Fact:
    """What an input that the forward overwrites seems to be for."""
    case, context = evaluation.case, evaluation.context
    slot = case.call.slots[name]
    if slot.role == "buffer":
        return Fact.BUFFER
    if name in evaluation.seen.aliases:
        return Fact.IN_PLACE
    if name in context.operator.discovered.updated:
        return Fact.STATE
    if not context.operator.framework:
        is_counter = is_inexact(slot.dtype) or not slot.shape
        return Fact.of(STATE=not slot.is_differentiable and is_counter)
    reference = context.reference(case)
    before, after = reference.copies(case.inputs), reference.copies(case.inputs)
    with suppress(Raised):
        reference(after)
    return Fact.of(STATE=not same_values(before[name], after[name]))
