"""The failures that checks find in one case, and the log in which the policy rules on them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum, StrEnum, auto

from conformance import policy
from conformance.boundary import Raised, Stage
from conformance.errors import one_line
from conformance.facts import Fact
from conformance.oracles.mismatch import Mismatch, Part
from conformance.oracles.problem import Problem

FailureKey = tuple[str, str]  # the check and the target


class Symptom(Enum):
    """How a failure shows, which decides its reproducer and the code that it points at."""

    OTHER = auto()  # its reproducer is a replay
    VALUE = auto()  # in one forward and backward; the mismatch says where
    SECOND_DERIVATIVE = auto()  # the same, for the backward of the backward
    RAISES = auto()
    IN_FORWARD = auto()  # the forward is at fault, though no entry of an output is wrong


@dataclass(frozen=True)
class Failure:
    """Something wrong in one case, before the policy has seen it and the case is shrunk."""

    check: str  # one of `results.CHECKS`
    target: str  # the input or output at fault, if there is one
    claim: str  # a clause, to which the trigger is added: "The gradient of `x` is wrong"
    symptom: Symptom = Symptom.OTHER
    detail: str = ""  # whole sentences that follow
    _: KW_ONLY
    facts: Fact = Fact.NONE
    mismatch: Mismatch | None = None
    problem: Problem | None = None  # the one in which `mismatch` was found, if in the judged run
    raised: Raised | None = None
    is_final: bool = False  # if it stands, the later checks would have nothing to go on

    @property
    def key(self) -> FailureKey:
        return self.check, self.target

    def having(self, facts: Fact) -> "Failure":
        return replace(self, facts=self.facts | facts)

    def fill(self, template: str) -> str:
        """Return the text of a rule, with this failure's words in its gaps."""
        raised = self.raised
        stage, error = (raised.stage, one_line(raised.error)) if raised else ("", "")
        return template.format(target=self.target, claim=self.claim, stage=stage, error=error)


class Reason(StrEnum):
    """Why a case proves nothing. The values are stored in results."""

    NO_GRADIENT = "no output is differentiable"
    UNRESOLVED = "a gradient of zero would have passed"
    OVERFLOW = "the reference overflows the dtype"
    SINGULAR = "the point is a kink or a jump"
    WRONG = "the answer is wrong"
    SETTLED = "an earlier case has shown its gradients to be wrong"
    UNREPEATABLE = "the forward differs from call to call"
    RAISED = "a further call raised"
    COSTLY = "the call is too costly"


@dataclass(frozen=True)
class Measurement:
    """How closely the values of a case were seen to be right."""

    unjudged: Reason | None  # set if no gradient was judged
    share: float  # the worst error, as a share of its allowance
    inputs: Sequence[str]  # those whose gradients were due
    # The smallest relative error that would have shown: by input, or with no gradient by output.
    resolutions: Mapping[str, float]
    zeros: Set[str]  # the inputs whose gradient is zero, and should be
    outputs: Set[str]  # those that were judged
    least_roundoff: float = 0.0  # set if it was judged as a coarser dtype


@dataclass(frozen=True)
class Refused:
    """The case lies outside what the kernel or its reference takes. Only the policy says so."""

    reason: str
    stage: Stage | None  # where the kernel raised, if it did


@dataclass
class CaseLog:
    """What the checks have found in one case so far, after the policy has seen it."""

    facts: Fact = Fact.NONE  # those that hold for every failure of the case
    failures: list[Failure] = field(default_factory=list)
    refusal: Refused | None = None
    measurement: Measurement | None = None
    unjudged: Reason | None = None
    is_over: bool = False  # no further check is to run
    agreement: dict[str, bool] = field(default_factory=dict)  # with the kernel, by oracle
    excused: Fact = Fact.NONE  # the facts of the failures that were excused
    rules: list[str] = field(default_factory=list)  # the names of the rules that excused them
    notes: dict[str, str] = field(default_factory=dict)  # by topic
    unreached: list[str] = field(default_factory=list)  # what a pass would not cover
    modes: list[str] = field(default_factory=list)  # those in which it was compared

    @property
    def is_clean(self) -> bool:
        """Return whether the case has been neither refused nor failed."""
        return not self.refusal and not self.failures

    @property
    def keys(self) -> set[FailureKey]:
        return {failure.key for failure in self.failures}

    @property
    def is_judged(self) -> bool:
        return self.measurement is not None and not self.measurement.unjudged

    @property
    def is_void(self) -> bool:
        """Return whether the case ended before the kernel's answer was looked at."""
        return bool(self.refusal) or self.unjudged is Reason.COSTLY

    def shows(self, failure: Failure) -> bool | None:
        """Return whether the case has this failure, or None if it cannot tell."""
        if failure.key in self.keys:
            return True
        is_hidden_by_another = any(
            other.check == "forward" or other.target in ("", failure.target)
            for other in self.failures
        )
        reason = self.measurement.unjudged if self.measurement else None
        is_incomparable = failure.mismatch and reason in (Reason.OVERFLOW, Reason.SINGULAR)
        return None if self.is_void or is_hidden_by_another or is_incomparable else False

    def note(self, text: str, topic: str = "") -> None:
        """Tell the user something. Of the notes on one topic, a result keeps the first."""
        self.notes.setdefault(topic or text, text)

    def excuse(self, failure: Failure) -> policy.Rule | None:
        """Return the rule that excuses a failure, if there is one, and put it on the record."""
        facts = failure.facts | self.facts
        rule = policy.rule_for(facts)
        if rule:
            self.rules.append(rule.name)
            self.excused |= facts
            if rule.note:
                self.note(failure.fill(rule.note), topic=f"{rule.note} {failure.target}")
            if rule.unreached:
                self.unreached.append(failure.fill(rule.unreached))
        return rule

    def allows(self, facts: Fact, claim: str = "") -> bool:
        """Return whether the policy lets a check go easier on the kernel, for these facts."""
        return self.excuse(Failure("", "", claim, facts=facts)) is not None

    def stands(self, failure: Failure) -> bool:
        """Return whether no rule would excuse a failure. This records nothing."""
        return policy.rule_for(failure.facts | self.facts) is None

    def record(self, failures: Iterable[Failure]) -> None:
        """Keep the failures of one check that stand. If none does, a rule may refuse the case."""
        standing, refusals = [], []
        for failure in failures:
            rule = self.excuse(failure)
            if rule is None:
                standing.append(failure.having(self.facts))
            elif rule.refusal:
                stage = failure.raised.stage if failure.raised else None
                refusals.append(Refused(failure.fill(rule.refusal), stage))
        if standing:
            self.failures += standing
            self.is_over |= any(failure.is_final for failure in standing)
        elif refusals:
            self.refusal, self.failures, self.measurement = refusals[0], [], None
            self.is_over = True

    def give_up(self, reason: Reason) -> None:
        """End the case, since right cannot be told from wrong in it."""
        self.unjudged, self.is_over = self.unjudged or reason, True


def failure_of(
    check: str,
    mismatch: Mismatch,
    predicate: str,
    symptom: Symptom = Symptom.OTHER,
    detail: str = "",
) -> Failure:
    """Return the failure whose claim says `predicate` of the tensor that has the mismatch."""
    name, facts = mismatch.name, mismatch.singularity
    is_gradient = mismatch.part is Part.GRADIENT
    subject = f"The gradient of `{name}`" if is_gradient else output_subject(name)
    claim = f"{subject} {predicate}"
    return Failure(check, name, claim, symptom, detail, facts=facts, mismatch=mismatch)


def output_subject(name: str) -> str:
    """Return the words with which a sentence about an output, or an updated input, begins."""
    if not name.startswith("output"):
        return f"What the call leaves in `{name}`"
    return "The output" if name == "output" else f"`{name}`"
