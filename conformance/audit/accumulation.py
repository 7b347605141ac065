"""The findings for gradients that are not the sum of their step's backwards."""

from collections import defaultdict

from conformance.audit.gradient_sums import StepSums
from conformance.audit.step_findings import StepFindings
from conformance.audit.step_records import RankRecord, StepRecord
from conformance.results import in_words

ComparedSteps = list[tuple[list[StepRecord], StepSums]]  # each step, with every rank's record

_DEPARTURES = {
    "wiped": "lacks {lost} of its {total} backwards, at {lines}. It was cleared before any "
    "optimizer had used them.",
    "stale": "still holds that of the step before. Nothing has cleared it.",
    "rescaled": "is scaled otherwise than the rest, the first by a factor of {size:.3g}.",
    "replicas": "differs between ranks that hold the same weights. It is not reduced over them, as "
    "when a forward bypasses its parallel wrapper.",
    "clipped": "is the same on ranks that hold the same weights until it is clipped, and then "
    "differs. The norm is not reduced over them.",
    "unreduced": "is that of one rank alone, and lacks the others' backwards.",
    "changed": "is no multiple of the sum of this step's backwards. The first is off by "
    "{size:.0%}.",
}


def check_sums(found: StepFindings, compared: ComparedSteps) -> None:
    """Fail each kind of departure once, and list the gradients that could not be compared."""
    for steps, sums in compared:
        by_kind: dict[str, list[str]] = defaultdict(list)
        others = [other for other in compared if other[0][0].optimizer != steps[0].optimizer]
        elsewhere = {number for _, other in others for number in other.used}
        elsewhere |= {number for number, each in steps[0].backwards.items() if each.is_read}
        for name, departure in sums.departures.items():
            # A critic's gradient from its generator's backward is rightly cleared.
            if departure.kind != "wiped" or not elsewhere.issuperset(departure.backwards):
                by_kind[departure.kind].append(name)
        if "replicas" in by_kind:  # the norms differ for that reason
            by_kind.pop("clipped", None)
        for kind, names in by_kind.items():
            _fail_as_departure(found, kind, names, steps, sums, elsewhere)
        _check_foreign_backwards(found, steps[0], sums, others)
        if sums.assigned:
            why = "which the script has set itself, so that no backward's is in it"
            found.unreached.append(f"the gradient of {found.listed(sums.assigned)}, {why}")
        if sums.unreadable:
            why = "whose layout over the ranks or in memory cannot be read"
            found.unreached.append(f"the gradient of {found.listed(sums.unreadable)}, {why}")


def _fail_as_departure(
    found: StepFindings,
    kind: str,
    names: list[str],
    steps: list[StepRecord],
    sums: StepSums,
    used: set[int],
) -> None:
    step = next(step for step in steps if names[0] in step.gradients)
    departure, history = sums.departures[names[0]], step.gradients[names[0]]
    lost = [step.backwards[number] for number in departure.backwards if number in step.backwards]
    predicate = _DEPARTURES[kind].format(
        size=departure.size,
        lost=len(departure.backwards),
        total=len(history.produced),
        lines=in_words(backward.line for backward in lost if backward.number not in used),
    )
    message = f"At the step at {step.line}, the gradient of {found.listed(names)} {predicate}"
    first = min(departure.backwards or sums.used & history.produced.keys(), default=0)
    writes = [line for line, after in history.writes.items() if after >= first and kind != "stale"]
    writers = [f"the hook at {history.hook}", *writes] if history.hook else writes
    if kind == "wiped" and writes:
        message += f" That happens at {writes[0]}."
    elif kind not in ("wiped", "stale") and writers:
        message += f" It is written by {in_words(writers)}."
    check = "replicas" if kind in ("replicas", "clipped") else "accumulation"
    line = writes[0] if writes else history.hook or step.line
    is_often_meant = kind in ("rescaled", "changed", "wiped")
    found.fail(check, kind, message, names[0], line, is_often_meant)


def _check_foreign_backwards(
    found: StepFindings, step: StepRecord, sums: StepSums, others: ComparedSteps
) -> None:
    """Fail a gradient that still holds a backward from a finished step of another optimizer.

    Optimizers may share their backwards, at any pace. But here the other has no part in the
    later ones.
    """
    if (latest := step.backwards.get(max(sums.used, default=0))) is None:
        return
    for (other, *_), other_sums in others:
        shared = sums.used & other_sums.used & step.backwards.keys()
        is_finished = other.after < latest.number and latest.reached.isdisjoint(other.gradients)
        if not (shared and is_finished):
            continue
        earlier = step.backwards[min(shared)]
        both = earlier.reached & latest.reached
        if names := [name for name in step.gradients if name in both]:
            message = (
                f"At the step at {step.line}, the gradient of {found.listed(names)} still holds "
                f"the backward at {earlier.line}, which was for the step of another optimizer at "
                f"{other.line}. Nothing has cleared it since."
            )
            found.fail("accumulation", "foreign", message, names[0], step.line, may_be_meant=True)


def check_unused_backwards(
    found: StepFindings, compared: ComparedSteps, own: RankRecord, is_over: bool
) -> None:
    """Fail a backward that no optimizer has used. `is_over` says that the script has ended."""
    if any(sums.assigned or sums.unreadable for _, sums in compared):
        return  # the gradients may reach an optimizer through copies of the parameters
    last = max((step.after for step in own.steps), default=-1)
    if is_over and own.held and not own.step_count and not own.has_scaler:
        last = own.backward_count
    taken = {number for step in own.steps for number in step.backwards}
    stepping = {name for step in own.steps for name in step.gradients}
    for number, backward in own.backwards.items():
        is_pending = own.step_count and not is_over and backward.reached & own.held
        if number <= last and not (number in taken or backward.is_read or is_pending):
            names = sorted(backward.reached)
            reaches = (
                f"It reaches only {found.listed(names)}" if names else "It reaches no parameter"
            )
            message = f"No optimizer ever uses the backward at {backward.line}. {reaches}."
            found.fail("accumulation", "unused", message, "".join(names[:1]), backward.line, True)
    if own.steps and (idle := [name for name in own.pending if name not in stepping]):
        found.remarks.append(
            f"{found.listed(idle)} got a gradient, but no optimizer that made a step holds it."
        )
