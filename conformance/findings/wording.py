"""Putting a shrunk failure into words."""

import math
from dataclasses import replace

import torch

from conformance.boundary import Raised
from conformance.declaration.draw import Kind, Label
from conformance.dtypes import widen
from conformance.findings.counterexample import Counterexample
from conformance.findings.forms import Form, describe_form, number
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.judging.evaluation import Evaluation
from conformance.oracles.differences import Differences, flat
from conformance.oracles.entrywise import MOST_ENTRIES, Entrywise
from conformance.oracles.mismatch import Mismatch, Part
from conformance.reproducer import write_reproducer
from conformance.results import Entry, Finding, HeatMap

_HEAT_MAP_SIDE = 32


def make_finding(found: Counterexample, may_call: bool = True) -> Finding:
    """`may_call`: there is time to call the kernel, in order to recognise the error's form."""
    failure, case = found.failure, found.evaluation.case
    trigger = [
        _clause(case, name, label)
        for name, label in found.trigger.items()
        if name not in (axes.MODE, axes.MAPPED)
    ]
    when = f" when {' and '.join(trigger)}" if trigger else ""
    sentences = [f"{failure.claim}{when}.", failure.detail]
    sentences += [
        f"With {name} at {extent} it is right."
        for name, extent in found.last_right.items()
        if name in found.trigger
    ]
    finding = Finding(failure.check, "", failure.target, trigger, case.describe(), case.recipe.id)
    if failure.mismatch:
        mismatch, form = explained(found) if may_call else (failure.mismatch, Form())
        if (
            may_call
            and found.original
            and found.original.failure.mismatch
            and not form.is_positional
        ):
            form = explained(found.original)[1]
            form = Form() if form.is_positional else form
        if failure.check not in ("memory", "precision"):
            sentences.append(form.text)
        is_referenced = failure.problem and not failure.problem.is_own
        others = _other_oracles(found.evaluation, mismatch) if is_referenced else {}
        finding.entry = _entry(mismatch, {**others, **mismatch.expected})
        finding.heat_map = _heat_map(mismatch.shares)
    finding.message = " ".join(filter(None, sentences))
    finding.reproducer = write_reproducer(found.evaluation, failure, finding)
    return finding


def explained(found: Counterexample) -> tuple[Mismatch, Form]:
    """The mismatch, with a whole true gradient if differences can afford one, and its form."""
    mismatch, problem = found.failure.mismatch, found.failure.problem
    assert mismatch is not None
    if problem and mismatch.is_of_wide_run and not mismatch.sides and mismatch.got is not None:
        inputs, cotangents, wrt = problem.point
        if 0 < inputs[mismatch.name].numel() <= MOST_ENTRIES and cotangents:
            # Only an input of the same shape can have been swapped with this one.
            alike = [name for name in wrt if inputs[name].shape == mismatch.got.shape]
            point = problem.point._replace(wrt=list(dict.fromkeys([mismatch.name, *alike[:3]])))
            problem = replace(problem, oracle=Entrywise(problem.model, point), point=point)
            truth = problem.true_gradients[mismatch.name]
            blur = problem.oracle_roundoff**0.5 * truth.abs().max().item()
            shares = (mismatch.got - truth).abs() / max(mismatch.allowed, blur, 1e-300)
            if truth.isfinite().all():
                mismatch = replace(mismatch, truth=truth, shares=shares.nan_to_num(torch.inf))
    return mismatch, describe_form(mismatch, problem)


def _other_oracles(evaluation: Evaluation, mismatch: Mismatch) -> dict[str, complex]:
    """What they say of the entry at fault."""
    context, problem, name = evaluation.context, evaluation.problem, mismatch.name
    values: dict[str, complex] = {}
    if mismatch.part is Part.OUTPUT:
        return values
    reference, (inputs, cotangents, _) = context.reference(evaluation.case), problem.point
    try:
        if context.operator.analytic and context.operator.framework:
            gradients = problem.filled(reference.answer(*problem.point))
            values["framework"] = gradients[name][mismatch.index].item()
        differences = Differences(reference, reference.copies(inputs), cotangents, 0.0)
    except Raised:
        return values
    point, slopes = differences.point[name], []
    length = abs(point[mismatch.index].item()) or 1.0
    for unit in (1, 1j) if point.is_complex() else (1,):
        direction = torch.zeros_like(widen(point))
        direction[mismatch.index] = direction.new_tensor(unit * length)
        slope = differences.slope({name: flat(direction)}, differences.step)
        if not math.isfinite(length) or not slope.error <= 1e-3 * max(abs(slope.value), length):
            return values
        slopes.append(unit * slope.value / length)
    return values | {"numerical": sum(slopes)}


def _clause(case: Case, name: str, label: Label) -> str:
    kind = axes.axis_kind(case.call.draw.axes, name)
    tensor = name.partition(" of ")[2]
    if kind in (Kind.LAYOUT, Kind.COTANGENT_LAYOUT, Kind.VALUES) or name == axes.values_axis(
        tensor
    ):
        return f"`{tensor}` is {label}" if tensor in case.inputs else f"{tensor} is {label}"
    if kind == Kind.RANK:
        first = case.call.slots.get(tensor) or next(iter(case.call.slots.values()))
        return f"`{first.name}` has rank {len(first.shape)}"
    if kind == Kind.BROADCAST:
        return f"`{tensor}` is {label}"
    if kind == Kind.ALIASING:
        return str(label)
    if name == axes.SUBSET:
        verb = "requires" if len(case.wrt) == 1 else "require"
        return f"only {', '.join(f'`{each}`' for each in case.wrt)} {verb} a gradient"
    if name == axes.BATCHED:
        return f"{label} is batched"
    if name == axes.BATCH_AXIS:
        return f"the batch axis is the {label}"
    if name == axes.USED:
        return f"{label} has a cotangent"
    return f"{name} is {label}"


def _entry(mismatch: Mismatch, expected: dict[str, complex]) -> Entry:
    ruling = next(iter(mismatch.expected))
    got = None if mismatch.got is None else mismatch.got[mismatch.index].item()
    # Enough digits to show the difference.
    digits = next(
        (
            n
            for n in range(4, 18)
            if got is None or number(got, n - 1) != number(expected[ruling], n - 1)
        ),
        4,
    )
    shown = {name: number(expected[name], digits) for name in dict.fromkeys([ruling, *expected])}
    text = "None" if got is None else number(got, digits)
    return Entry(list(mismatch.index), text, shown, mismatch.allowed)


def _heat_map(shares: torch.Tensor | None) -> HeatMap | None:
    if shares is None:
        return None
    rows = shares.reshape(-1, shares.shape[-1] if shares.ndim else 1).cpu()
    size = [min(extent, _HEAT_MAP_SIDE) for extent in rows.shape]
    cells = torch.nn.functional.adaptive_max_pool2d(rows[None], size)[0]
    return HeatMap(list(shares.shape), [[float(f"{c:.2g}") for c in row] for row in cells.tolist()])
