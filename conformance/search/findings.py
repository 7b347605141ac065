"""Putting a shrunk failure into words."""

from dataclasses import replace

import torch

from conformance.checks.defects import Mismatch
from conformance.checks.rig import Rig
from conformance.checks.witnesses import other_opinions
from conformance.declaration.draw import Label
from conformance.generator import axes
from conformance.generator.case import Case
from conformance.oracles.entrywise import MOST_ENTRIES, Entrywise
from conformance.reproducer import write_reproducer
from conformance.results import Entry, Finding, HeatMap
from conformance.search.forms import DECLARE_CONSTANT, describe_form, is_positional, number
from conformance.search.shrink import Failure

_HEAT_MAP_SIDE = 32


def make_finding(rig: Rig, failure: Failure) -> Finding:
    defect, found = failure.defect, failure.found
    case, mismatch = found.case, defect.mismatch
    trigger = [_clause(case, name, label) for name, label in failure.trigger.items()]
    when = f" when {' and '.join(trigger)}" if trigger else ""
    sentences = [f"{defect.claim}{when}.", defect.detail]
    sentences += [
        f"With {name} at {extent} it is right."
        for name, extent in failure.last_right.items()
        if name in failure.trigger
    ]
    finding = Finding(defect.check, "", defect.target, trigger, case.describe(), case.recipe.id)
    if mismatch:
        problem = found.problem if defect.scenario == "once" else None
        mismatch, form = _explained(failure)
        if failure.original and failure.original.defect.mismatch and not is_positional(form):
            form = _explained(failure.original)[1]
            form = "" if is_positional(form) else form
        if defect.check not in ("memory", "precision"):
            sentences.append(form)
        if mismatch.got is None and defect.check == "gradient" and not trigger:
            sentences.append(DECLARE_CONSTANT.format(name=defect.target))
        elif (
            defect.check == "gradient" and not rig.has_reference and not (trigger or mismatch.sides)
        ):
            rig.note("If a gradient is a surrogate by design, pass a `reference` that has it too.")
        opinions = other_opinions(rig, case, problem, mismatch) if problem else {}
        finding.entry = _entry(mismatch, {**opinions, **mismatch.expected})
        finding.heat_map = _heat_map(mismatch.shares)
    finding.message = " ".join(filter(None, sentences))
    finding.reproducer = write_reproducer(rig, found, defect, finding)
    return finding


def _explained(failure: Failure) -> tuple[Mismatch, str]:
    """The mismatch, with a whole true gradient if differences can afford one, and its form."""
    mismatch = failure.defect.mismatch
    problem = failure.found.problem if failure.defect.scenario == "once" else None
    assert mismatch is not None
    if problem and mismatch.is_of_wide_run and not mismatch.sides and mismatch.got is not None:
        small = [k for k in problem.wrt if 0 < problem.inputs[k].numel() <= MOST_ENTRIES]
        if mismatch.name in small:
            problem = replace(problem, oracle=Entrywise(problem.model), wrt=small)
            truth = problem.true_gradients[mismatch.name]
            blur = problem.oracle_roundoff**0.5 * truth.abs().max().item()
            shares = (mismatch.got - truth).abs() / max(mismatch.allowed, blur, 1e-300)
            if truth.isfinite().all():
                mismatch = replace(mismatch, truth=truth, shares=shares.nan_to_num(torch.inf))
    return mismatch, describe_form(mismatch, problem)


def _clause(case: Case, name: str, label: Label) -> str:
    kind = axes.axis_kind(case.outline.draw.axes, name)
    tensor = name.partition(" of ")[2]
    if kind in ("layout", "cotangent layout", "values") or name == axes.values_axis(tensor):
        return f"`{tensor}` is {label}" if tensor in case.inputs else f"{tensor} is {label}"
    if kind == "rank":
        first = case.outline.slots.get(tensor) or next(iter(case.outline.slots.values()))
        return f"`{first.name}` has rank {len(first.shape)}"
    if kind == "broadcast":
        return f"`{tensor}` is {label}"
    if name == axes.SUBSET:
        verb = "requires" if len(case.wrt) == 1 else "require"
        return f"only {', '.join(f'`{each}`' for each in case.wrt)} {verb} a gradient"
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
