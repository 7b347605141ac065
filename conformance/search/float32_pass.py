"""Searching a half-precision example again in float32, within the same result.

An error of a few percent is less than bfloat16 rounds, and a wrong formula often makes no more.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch

from conformance import policy
from conformance.execution.launches.launch_log import Specialisations, launching
from conformance.explain.offers import Searched
from conformance.generator.axes import IN_FLOAT32
from conformance.generator.recipe import Recipe
from conformance.plan.budget import Clock
from conformance.profiles import PROFILES
from conformance.results import Finding, Result
from conformance.search.one_dtype import may_add_float32, search_one_dtype
from conformance.trial import Trial


def search_with_float32(trial: Trial, clock: Clock) -> Searched:
    """Return the search of a trial, and if that finds nothing in half precision, of float32 too."""
    with launching(specialisations=Specialisations(PROFILES[trial.profile].specialisations)):
        return _search_both(trial, clock)


def _search_both(trial: Trial, clock: Clock) -> Searched:
    search = partial(search_one_dtype, clock=clock)
    if not trial.is_in_own_half_precision:
        return search(trial)
    wide = replace(trial, dtype=torch.float32, is_widened=True)
    if trial.only_case:
        replayed = search(wide if _is_of_float32(trial.only_case) else trial)
        return replayed._replace(result=replace(replayed.result, dtype=trial.cell[2]))
    own_pins = tuple(pin for pin in trial.pins if not _is_of_float32(pin.case_id))
    first = search(replace(trial, pins=own_pins))
    is_wanted = (may_add_float32(trial) and first.takes_wider) or own_pins != trial.pins
    if first.result.findings or not is_wanted or trial.example_only:
        return first
    # A fault that is known in half precision is known here too, so this part gets every pin.
    second = search(wide)
    result = _joined(first.result, second.result)
    if clock.has_cut:
        result.unreached.append("the rest of the cases in float32, as the time budget ran out")
    return Searched(result, second.candidates, True)


def _is_of_float32(case_id: str) -> bool:
    return IN_FLOAT32.items() <= Recipe.from_id(case_id).choices.items()


def _joined(half: Result, wide: Result) -> Result:
    """Return one result. Float32 can add a failure, but cannot make up for what half left open."""

    def own(findings: list[Finding]) -> list[Finding]:
        return [finding for finding in findings if _is_of_float32(finding.case_id)]

    waived = {(finding.check, finding.target) for finding in half.waived}
    known, notes, unreached = half.known + own(wide.known), list(half.notes), list(half.unreached)
    if wide.verdict in policy.UNJUDGED:
        unreached.append(f"float32, in which the check is {wide.verdict}")
    elif wide.resolution and not wide.findings:
        notes.append(f"In float32, a relative error of {wide.resolution:.1g} would be seen.")
    return replace(
        half,
        verdict="fail" if wide.findings else "known" if known else half.verdict,
        findings=wide.findings,
        waived=half.waived + [new for new in wide.waived if (new.check, new.target) not in waived],
        known=known,
        fixed=half.fixed + own(wide.fixed),
        notes=notes,
        unreached=unreached,
        tried=half.tried + wide.tried,
        judged=half.judged + wide.judged,
        refusals=half.refusals + wide.refusals,
        rules=dict(Counter(half.rules) + Counter(wide.rules)),
        unjudged=dict(Counter(half.unjudged) + Counter(wide.unjudged)),
        specialisations=wide.specialisations,
        coverage=half.coverage | ({"dtype": {"float32": wide.judged}} if wide.judged else {}),
    )
