"""The findings for gradients that are not the sum of their step's backwards."""

from collections import defaultdict

from conformance.audit.gradient_sums import StepSums
from conformance.audit.step_findings import StepFindings
from conformance.audit.step_records import RankRecord, StepRecord
from conformance.results import in_words

ComparedSteps = list[tuple[list[StepRecord], StepSums]]  # each step, with every rank's record


def check_sums(found: StepFindings, compared: ComparedSteps) -> None:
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
    subject = f"At the step at {step.line}, the gradient of {found.listed(names)}"
    first = min(departure.backwards or sums.used & history.produced.keys(), default=0)
    writes = [line for line, after in history.writes.items() if after >= first]
    suspects = [f"the hook at {history.hook}"] * bool(history.hook) + writes
    where = f" It is written by {in_words(suspects)}." if suspects else ""
    if kind == "wiped":
        lost = [step.backwards[each] for each in departure.backwards if each in step.backwards]
        lines = in_words([each.line for each in lost if each.number not in used])
        message = (
            f"{subject} lacks {len(departure.backwards)} of its {len(history.produced)} "
            f"backwards, at {lines}. It was cleared before any optimizer had used them."
        )
        where = f" That happens at {writes[0]}." if writes else ""
    elif kind == "stale":
        message = f"{subject} still holds that of the step before. Nothing has cleared it."
        where, writes = "", []
    elif kind == "rescaled":
        message = (
            f"{subject} is scaled otherwise than the rest, the first by a factor of "
            f"{departure.size:.3g}."
        )
    elif kind == "replicas":
        message = (
            f"{subject} differs between ranks that hold the same weights. It is not reduced "
            "over them, as when a forward bypasses its parallel wrapper."
        )
    elif kind == "clipped":
        message = (
            f"{subject} is the same on ranks that hold the same weights until it is clipped, "
            "and then differs. The norm is not reduced over them."
        )
    elif kind == "unreduced":
        message = f"{subject} is that of one rank alone, and lacks the others' backwards."
    else:
        message = (
            f"{subject} is no multiple of the sum of this step's backwards. The first is off "
            f"by {departure.size:.0%}."
        )
    check = "replicas" if kind in ("replicas", "clipped") else "accumulation"
    line = writes[0] if writes else history.hook or step.line
    is_often_meant = kind in ("rescaled", "changed", "wiped")
    found.fail(check, kind, message + where, names[0], line, is_often_meant)


def _check_foreign_backwards(
    found: StepFindings, step: StepRecord, sums: StepSums, others: ComparedSteps
) -> None:
    """Fail a gradient that still holds a backward from a finished step of another optimizer.

    Optimizers may share their backwards, at any pace. But here the other has no part in the
    later ones.
    """
    latest = step.backwards.get(max(sums.used, default=0))
    for (other, *_), other_sums in others if latest else ():
        shared = sorted(sums.used & other_sums.used & step.backwards.keys())
        if latest and shared and other.after < latest.number:
            if latest.reached.isdisjoint(other.gradients):
                earlier = step.backwards[shared[0]]
                both = earlier.reached & latest.reached
                if names := [name for name in step.gradients if name in both]:
                    message = (
                        f"At the step at {step.line}, the gradient of {found.listed(names)} "
                        f"still holds the backward at {earlier.line}, which was for the step "
                        f"of another optimizer at {other.line}. Nothing has cleared it since."
                    )
                    found.fail("accumulation", "foreign", message, names[0], step.line, True)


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
