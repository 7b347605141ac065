"""The checks of whether the kernel ran at all, whether it should have, how, and at what cost."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from traceback import walk_tb

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import Failure, Reason, Symptom
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation, holds
from conformance.declaration.draw import TRAINING, Guess, OutsideDomain
from conformance.errors import UsageError, one_line
from conformance.execution.collectives import NEEDS_RANKS, wants_group
from conformance.execution.dispatch import Cost, Exhausted, Interceptor
from conformance.execution.launches.emulation import is_emulating, may_be_a_gap
from conformance.execution.launches.launch_log import OverBudget, Uninterpretable
from conformance.execution.observation import observe, rerun
from conformance.execution.torch_function import TorchFunction
from conformance.facts import Fact
from conformance.frameworks.ranks.messages import OutputMisplaced, RankFailed
from conformance.generator.axes import ALIASING, FIXED, link_axis
from conformance.generator.call import CallSpec, specify_call
from conformance.generator.case import Case, case_of
from conformance.generator.layouts import SELF_OVERLAPPING
from conformance.generator.recipe import Recipe
from conformance.inference.source import package_of

_NOT_THE_KERNELS = {
    Uninterpretable: Fact.UNINTERPRETABLE,
    OverBudget: Fact.OVER_BUDGET,
}


def check_accepts(evaluation: Evaluation) -> Iterator[Failure]:
    """Yield a final failure if the case has no answer that the later checks could judge."""
    if failure := _why_unanswered(evaluation):
        yield replace(failure, is_final=True)


def _why_unanswered(evaluation: Evaluation) -> Failure | None:
    case, seen, context = evaluation.case, evaluation.seen, evaluation.context
    if seen.raised and (fact := _NOT_THE_KERNELS.get(type(seen.raised.error))):
        return Failure("forward", "", str(seen.raised.error), facts=fact)
    if seen.raised and evaluation.is_example:
        error = seen.raised.error
        if may_be_a_gap(error):
            claim = f"the emulated CUDA may lack what the example needs: {one_line(error)}"
            return Failure("forward", "", claim, facts=Fact.UNINTERPRETABLE)
        # It may come from how the example was put on ranks, or was not.
        if wants_group(error):
            raise UsageError(NEEDS_RANKS) from error
        if isinstance(error, OutputMisplaced):
            raise UsageError(f"on_ranks does not fit the example: {error}") from error
    contract = context.operator.contract
    if contract and holds(contract.refuses, case):
        if raised := seen.raised:
            return Failure("forward", "", str(raised), facts=Fact.BY_CONTRACT, raised=raised)
        return Failure("contract", "", "The call is accepted, but its contract refuses it")
    if raised := seen.raised:
        if raised.stage is Stage.BACKWARD and _reference_raises(evaluation):
            claim = f"in the reference too, {raised}"
            return Failure("forward", "", claim, facts=Fact.ORACLE_RAISES, raised=raised)
        if raised.stage is Stage.BACKWARD and _raises_when_linked(evaluation):
            evaluation.facts &= ~Fact.GUESSED
        if _is_torchs_in_evaluation_mode(case, raised):
            evaluation.facts |= Fact.GUESSED
        return _raising(evaluation, raised)
    for name in seen.written_in_forward:
        if _shares_memory(case, name):
            claim = f"The forward overwrites `{name}`, whose entries share memory"
            return Failure("mutation", name, claim, Symptom.IN_FORWARD, facts=Fact.OVERLAPPING)
    if not seen.tracked and case.wrt and context.traits.written_gradients.issuperset(case.wrt):
        return Failure("forward", "", "The backward is not reached", facts=Fact.UNREACHED_BACKWARD)
    return None


def _is_torchs_in_evaluation_mode(case: Case, raised: Raised) -> bool:
    """Return whether torch itself raises once we have called `eval`, as cuDNN's backwards do."""
    if not case.call.draw.guessed_options.get(TRAINING):  # that is the example's value
        return False
    return not any(package_of(frame.f_globals) for frame, _ in walk_tb(raised.error.__traceback__))


def _shares_memory(case: Case, name: str) -> bool:
    """Return whether an input overlaps itself, or is passed as two arguments."""
    is_repeated = ALIASING in case.effective and [*case.call.slot_of.values()].count(name) > 1
    return is_repeated or case.layouts[name].name in SELF_OVERLAPPING


def _reference_raises(evaluation: Evaluation) -> bool:
    """Return whether the reference also raises on a case that nobody has promised."""
    context, case = evaluation.context, evaluation.case
    if not context.operator.framework or evaluation.facts & (Fact.EXAMPLE | Fact.PROMISED):
        return False
    try:
        context.reference(case).answer(case.inputs, case.cotangents, case.wrt)
    except Raised:
        return True
    return False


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
    draw = call.draw
    links = [name for name in draw.axes if name.startswith(link_axis(""))]
    lengths: dict[str, list[int]] = defaultdict(list)
    for link in links:
        leader, follower = str(draw.axes[link].plain), str(draw.taken[link])
        lengths[leader] += [draw.extents.get(leader, 1), draw.extents.get(follower, 1)]
    chosen = {leader: choose(lengths[leader]) for leader in lengths if leader != FIXED}
    return call.recipe.without(*links).choosing(chosen)


def _raising(evaluation: Evaluation, raised: Raised) -> Failure:
    """Return the failure of a kernel that raised, worded for where and on what it did."""
    is_forward, detail = raised.stage is Stage.FORWARD, f"It raises {one_line(raised.error)}"
    # With other axes than the example's, the placements may be at fault.
    is_misplaced = (
        isinstance(raised.error, OutputMisplaced) and Fact.OTHER_RANK not in evaluation.facts
    )
    is_fatal = is_misplaced or isinstance(raised.error, RankFailed)
    if is_fatal:
        claim, cause = f"The {raised.stage} does not complete", str(raised.error)
        detail = f"{cause[:1].upper()}{cause[1:]}."
    elif evaluation.is_example:
        claim = f"The {raised.stage} fails on its own example"
        with suppress(Raised):
            if is_forward and evaluation.kernel().outputs(evaluation.case.inputs):
                detail += " It runs if nothing requires a gradient, so mark the inputs that do."
    elif Fact.PROMISED in evaluation.facts:
        claim = f"The {raised.stage} fails inside its declared domain"
    elif is_forward:
        claim = "The forward refuses an input"
    else:
        claim = "The backward raises after the forward has accepted the call"
    context = evaluation.context
    lacks_gpu = context.device == "cpu" and not is_emulating()
    facts = Fact.RAISES | Fact.of(
        BACKWARD=not is_forward,
        FATAL=is_fatal,
        FORWARD=is_fatal and is_forward,
        NO_LAUNCH=lacks_gpu and context.operator.discovered.has_idle_triton,
    )
    check = "forward" if is_forward else "gradient"
    return Failure(check, "", claim, Symptom.RAISES, detail, facts=facts, raised=raised)


def check_traits(evaluation: Evaluation) -> Iterator[Failure]:
    """Put before the policy what calibration has learnt, where that widens an allowance."""
    context = evaluation.context
    if not evaluation.is_first:
        return
    if context.traits.output_roundoff:
        claim = "The output has a narrower dtype than the inputs"
        yield Failure("precision", "output", claim, facts=Fact.NARROW_OUTPUT)
    for constants in (context.widening.constants, context.reference_widening.constants):
        if constants:
            shown = ", ".join(dict.fromkeys(f"{value:.3g}" for value in constants.values()))
            yield Failure("forward", shown, shown, facts=Fact.DTYPE_CONSTANT)
    if context.autocast_dtype:
        claim = "The call has the precision of autocast"
        yield Failure("precision", "output", claim, facts=Fact.UNDER_AUTOCAST)
    if context.traits.is_unrepeatable:
        evaluation.note(
            "The forward differs from call to call under one seed, so no gradient can be "
            "compared. Draw random numbers from torch's generator, or take a seed argument."
        )
    if context.is_narrow and not context.has_reference:  # against one, the values show it
        claim = "The forward computes in a narrower dtype than that of its inputs"
        facts = Fact.NARROW_FORWARD
        yield Failure("precision", "output", claim, Symptom.IN_FORWARD, facts=facts)


_FASTEST_PRIMITIVE = 1e-6  # seconds; the clock only says when a count is worth taking
_ELEMENTS = 1000  # that take as long as calling a primitive does
_LARGEST = 2**14  # elements; a larger case is slow for its size, which growth has allowed for


class _Meter(Interceptor):
    """An interceptor that breaks a run off once it has cost more than `patience`."""

    @property
    def is_exhausted(self) -> bool:
        return counted(self.cost) > self.patience


def counted(cost: Cost) -> float:
    """Return a cost in primitives, of which a large one counts as several."""
    return max(cost.calls, cost.elements / _ELEMENTS)


def check_cost(evaluation: Evaluation) -> list[Failure]:
    """End a slow case as unjudged if one call of it runs too many primitives.

    A solver may not converge on generated values, or a grid may grow with them.
    """
    case, limit = evaluation.case, evaluation.context.most_primitives
    is_slow = evaluation.seen.seconds > limit * _FASTEST_PRIMITIVE and evaluation.size <= _LARGEST
    # The interpreter is always slow, and has a limit of its own.
    if not is_slow or evaluation.is_example or evaluation.seen.triton.is_interpreted:
        return []
    meter = _Meter()
    meter.patience = limit
    # The cost budget is not charged, or the clock would decide which cases a seed gives.
    context = evaluation.context
    kernel = TorchFunction(context.operator.implementation, case.call, context.style)
    with suppress(Raised, Exhausted):
        rerun(kernel, case, mode=meter)
    if meter.is_exhausted:
        evaluation.give_up(Reason.COSTLY)
        evaluation.unreached.append(
            f"the cases in which one call costs over {limit:,.0f} primitives; `deep` has more room"
        )
    return []
