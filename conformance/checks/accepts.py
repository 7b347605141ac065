"""Whether the kernel ran at all, and whether it should have."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import CaseResult, Failed, Failure, Passed, Symptom
from conformance.checks.context import MEDIUM
from conformance.checks.contract import holds
from conformance.checks.evaluation import Evaluation
from conformance.declaration.draw import Guess, OutsideDomain
from conformance.errors import UsageError, one_line
from conformance.execution.collectives import NEEDS_RANKS, wants_group
from conformance.execution.observation import observe
from conformance.facts import Fact
from conformance.frameworks.ranks.failures import OutputMisplaced, RankFailed
from conformance.generator.axes import ALIASING, FIXED, link_axis
from conformance.generator.call import CallSpec, specify_call
from conformance.generator.case import case_of
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import Recipe


def run(evaluation: Evaluation) -> CaseResult:
    case, seen, context = evaluation.case, evaluation.seen, evaluation.context
    contract = context.operator.contract
    if seen.raised and Fact.EXAMPLE in evaluation.facts:
        if wants_group(error := seen.raised.error):
            raise UsageError(NEEDS_RANKS) from error
        if isinstance(error, OutputMisplaced):
            raise UsageError(f"on_ranks does not fit the example: {error}") from error
    if contract and holds(contract.refuses, case):
        if seen.raised:
            return _unanswered(str(seen.raised), Fact.BY_CONTRACT, seen.raised)
        claim = "The call is accepted, but its contract refuses it"
        return Failed([Failure("contract", "", claim, Symptom.ACCEPTED)], is_final=True)
    if seen.raised and seen.raised.stage is Stage.BACKWARD and _reference_raises(evaluation):
        return _unanswered(f"in the reference too, {seen.raised}", Fact.ORACLE_RAISES, seen.raised)
    if seen.raised and seen.raised.stage is Stage.BACKWARD and _raises_when_linked(evaluation):
        evaluation.facts &= ~Fact.GUESSED
    if seen.raised:
        return Failed([_raising(evaluation, seen.raised)], is_final=True)
    for name in seen.written_in_forward:
        is_shared = ALIASING in case.effective and [*case.call.slot_of.values()].count(name) > 1
        if is_shared or case.layouts[name].name in SELF_OVERLAPPING:
            claim = f"The forward overwrites `{name}`, whose entries share memory"
            failure = Failure(
                "mutation", name, claim, Symptom.FORWARD_WRITES, facts=Fact.OVERLAPPING
            )
            return Failed([failure], is_final=True)
    if not seen.tracked and case.wrt and context.written_gradients.issuperset(case.wrt):
        return _unanswered("The backward is not reached", Fact.UNREACHED_BACKWARD)
    return Passed()


def _unanswered(claim: str, facts: Fact, raised: Raised | None = None) -> Failed:
    return Failed([Failure("forward", "", claim, facts=facts, raised=raised)], is_final=True)


def _reference_raises(evaluation: Evaluation) -> bool:
    """Then a generated case has no right gradient."""
    context, case = evaluation.context, evaluation.case
    if not context.operator.framework or evaluation.facts & (Fact.EXAMPLE | Fact.PROMISED):
        return False
    with suppress(Raised):
        context.reference(case).answer(case.inputs, case.cotangents, case.wrt)
        return False
    return True


def _raises_when_linked(evaluation: Evaluation) -> bool:
    """Return whether the backward raises without the guess that equal extents may differ.

    That guess may be in every case of a search, and must not excuse what has another cause.
    """
    context, call = evaluation.context, evaluation.case.call
    if call.guesses != {Guess.APART}:
        return False
    for choose in (max, min):
        recipe, draw = _linked(call, choose), call.draw
        with suppress(OutsideDomain):
            linked = specify_call(call.operator, recipe, draw.dtype, draw.device)
            if linked.largest <= MEDIUM:
                case = case_of(linked)
                raised = observe(context.kernel(case), case).raised
                if raised and raised.stage is Stage.BACKWARD:
                    return True
    return False


def _linked(call: CallSpec, choose: Callable[[list[int]], int]) -> Recipe:
    """Return the recipe in which the example's equal extents all have one of their lengths."""
    draw, links = call.draw, [each for each in call.draw.axes if each.startswith(link_axis(""))]
    lengths: dict[str, list[int]] = defaultdict(list)
    for name in links:
        leader = str(draw.axes[name].plain)
        lengths[leader] += [draw.extents.get(str(each), 1) for each in (leader, draw.taken[name])]
    chosen = {leader: choose(each) for leader, each in lengths.items() if leader != FIXED}
    return call.recipe.without(*links).choosing(chosen)


def _raising(evaluation: Evaluation, raised: Raised) -> Failure:
    is_example, is_forward = Fact.EXAMPLE in evaluation.facts, raised.stage is Stage.FORWARD
    claim = "The backward raises after the forward has accepted the call"
    if is_example or Fact.PROMISED in evaluation.facts:
        where = "on its own example" if is_example else "inside its declared domain"
        claim = f"The {raised.stage} fails {where}"
    elif is_forward:
        claim = "The forward refuses an input"
    detail = f"It raises {one_line(raised.error)}"
    # With other axes than the example's, the placements may be at fault.
    is_misshapen = isinstance(raised.error, OutputMisplaced)
    is_misshapen &= Fact.OTHER_RANK not in evaluation.facts
    if is_fatal := is_misshapen or isinstance(raised.error, RankFailed):
        claim, cause = f"The {raised.stage} does not complete", str(raised.error)
        detail = f"{cause[:1].upper()}{cause[1:]}."
    elif is_example and is_forward:
        with suppress(Raised):
            if evaluation.context.kernel(evaluation.case).outputs(evaluation.case.inputs):
                detail += " It runs if nothing requires a gradient, so mark the inputs that do."
    check = "forward" if is_forward else "gradient"
    facts = Fact.RAISES | Fact.of(
        BACKWARD=not is_forward, FATAL=is_fatal, FORWARD=is_fatal and is_forward
    )
    return Failure(check, "", claim, Symptom.RAISES, detail, facts=facts, raised=raised)
