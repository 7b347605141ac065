"""What precedes a search: finding what the kernel touches, and whether it can corrupt memory."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from conformance.boundary import Raised
from conformance.checks.calibration import fit_style
from conformance.declaration.draw import EXAMPLE
from conformance.devices import without_tf32
from conformance.execution import child
from conformance.execution.function import Answer, floating, snapshot
from conformance.execution.isolation import SavedState, isolated, modules_kept
from conformance.execution.launches.launch_log import LaunchLog, launching
from conformance.execution.raw_access import RawAccess
from conformance.execution.touched import Touched
from conformance.generator.case import Case
from conformance.generator.recipe import Recipe
from conformance.inference.callables import holders_of
from conformance.inference.discovery import discover, with_backward_reads, with_updates
from conformance.inference.source import names_triton_kernel
from conformance.plan.case_runner import CaseRunner
from conformance.trial import FirstCall, Trial


def first_call(trial: Trial, has_margins: bool = False) -> FirstCall:
    """Return what one forward and backward of the user's own call show, in its own dtype."""
    dtype = trial.operator.example[0] if trial.operator.example else trial.dtype
    own = replace(trial, dtype=dtype, only_case=None, pins=())
    own = replace(own, first_call=FirstCall(has_margins=has_margins), on_case=None)
    with isolated(trial.device):
        case = _example_case(replace(own, only_case=trial.only_case, pins=trial.pins))
        case = case or CaseRunner(own).build(Recipe.seeded(trial.seed, {}))
    if case is None:
        return FirstCall()
    if trial.on_case:
        trial.on_case(case.recipe.id, case.describe())
    kernel, reference = RawAccess(), RawAccess()
    of_reference = LaunchLog()
    with prepared(own) as (own, touched):
        runner = CaseRunner(own)
        if (case := runner.build(case.recipe, math.inf)) is None:
            return FirstCall()
        with kernel.active():
            context, seen = fit_style(runner.context, case)
            gradients = {
                name: None if gradient is None else gradient.clone()
                for name, gradient in seen.answer.gradients.items()
            }
        if own.operator.framework:
            with suppress(Raised), reference.active(), launching(log=of_reference):
                outputs, pullback = context.eager(case).vjp(snapshot(case.inputs), case.wrt)
                pullback(snapshot(floating(outputs)))
    answer = None if seen.raised else Answer(snapshot(touched.outputs), gradients)
    has_margins &= answer is not None
    return FirstCall(
        answer,
        case.recipe.seed,
        kernel.is_seen,
        reference.is_seen,
        has_margins,
        launches_triton=bool(seen.triton.launches) or seen.triton.is_interpreted,
        is_interpreted=seen.triton.is_interpreted,
        has_interpreted_reference=of_reference.is_interpreted,
    )


def with_first_call(trial: Trial) -> Trial:
    """Return the trial with its first call, and with margins if the kernel needs and takes them."""
    if trial.operator.runs_elsewhere:
        return replace(trial, first_call=FirstCall())
    # In a child the example itself may corrupt memory, so it is never run without margins first.
    first = trial.first_call or (None if child.is_child else first_call(trial))
    if first and (first.has_margins or not first.may_corrupt_memory):
        return replace(trial, first_call=first)
    again = first_call(trial, has_margins=True)
    if again.answer is None:  # the kernel does not take margins
        again = first_call(trial)
    has_margins = again.has_margins and again.may_corrupt_memory
    answer = (first or again).answer  # of the very first call
    return replace(trial, first_call=replace(again, has_margins=has_margins, answer=answer))


@contextmanager
def prepared(trial: Trial) -> Iterator[tuple[Trial, Touched]]:
    """Give the trial with what its kernel touches, all of which is afterwards as it was."""
    first, touched = trial.first_call or FirstCall(), Touched()
    operator = trial.operator.with_discovered(
        # An interpreted kernel can do no harm, but it takes its shapes on trust all the same.
        is_raw=first.is_raw or first.is_interpreted,
        has_raw_reference=first.has_raw_reference or first.has_interpreted_reference,
        has_margins=first.has_margins,
        is_interpreted=first.is_interpreted,
        has_interpreted_reference=first.has_interpreted_reference,
        has_idle_triton=not first.launches_triton
        and names_triton_kernel(trial.operator.implementation),
    )
    trial = replace(trial, operator=operator)
    with ExitStack() as stack:
        stack.enter_context(isolated(trial.device, operator.held_modules))
        if operator.contract:  # it promises full precision; a user's kernel has the user's settings
            stack.enter_context(without_tf32(trial.device))
        holders = holders_of(operator.implementation, operator.framework)
        stack.enter_context(SavedState(holders=holders))
        if example := _example_case(trial):
            if trial.on_case:
                trial.on_case(example.recipe.id, example.describe())
            operator, touched = discover(operator, example)
            stack.enter_context(modules_kept(operator.held_modules))
            operator = with_updates(operator, example, bool(touched.outputs))
            if (trial.only_case or trial.pins) and trial.only_case != example.recipe.id:
                example = _example_case(replace(trial, operator=operator)) or example
                operator = with_backward_reads(operator, example)
        reached = [*operator.discovered.captured, *operator.discovered.opaque.values()]
        stack.enter_context(SavedState(tensors=reached))
        yield replace(trial, operator=operator), touched


def _example_case(trial: Trial) -> Case | None:
    """Return the example. A pinned or replayed one has that id, since it may crash at once."""
    if not trial.operator.example:
        return None
    runner = CaseRunner(trial)
    own = runner.recipe({}).choosing(EXAMPLE)
    case_ids = filter(None, [trial.only_case, *(pin.case_id for pin in trial.pins)])
    stored = (recipe for recipe in map(Recipe.from_id, case_ids) if recipe.choices == own.choices)
    return runner.build(next(stored, own), math.inf)
