"""What the facts mean: every rule that excuses a failure, and which verdicts are a success.

A failure stands unless a rule here matches its facts. A result counts each rule that did.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from conformance.facts import Fact


@dataclass(frozen=True)
class Rule:
    """In its texts, {target}, {claim}, {stage} and {error} are the failure's."""

    name: str
    reason: str
    needs: Fact  # all of these
    unless: Fact = Fact.NONE  # any of these
    note: str = ""
    refusal: str = ""  # set if the whole case then counts as refused
    unreached: str = ""  # what a pass then does not cover


# The first rule that matches applies.
RULES = (
    Rule(
        "refused_dtype",
        "A kernel need not take other dtypes than its example's.",
        Fact.RAISES | Fact.OTHER_DTYPE,
        unless=Fact.STRICT,
        refusal="the {stage} raises {error}",
    ),
    Rule(
        "refused_device",
        "A kernel need not run on other devices than its example's.",
        Fact.RAISES | Fact.OTHER_DEVICE,
        unless=Fact.STRICT,
        refusal="the {stage} raises {error}",
    ),
    Rule(
        "refused_input",
        "A forward may refuse an input that its author did not promise.",
        Fact.RAISES,
        unless=Fact.EXAMPLE | Fact.PROMISED | Fact.BACKWARD | Fact.STRICT,
        refusal="the {stage} raises {error}",
    ),
    Rule(
        "refused_strides",
        "Neither a stated domain nor an accepting forward promises strides.",
        Fact.RAISES | Fact.STRIDED,
        unless=Fact.EXAMPLE | Fact.CONTRACT | Fact.STRICT,
        refusal="the {stage} raises {error}",
    ),
    Rule(
        "refused_rank",
        "An audit knows which ranks a model uses, and a backward may refuse the others.",
        Fact.RAISES | Fact.OTHER_RANK | Fact.RECORDED,
        unless=Fact.STRICT,
        refusal="the {stage} raises {error}",
    ),
    Rule(
        "refused_repeat",
        "A kernel may free in its backward what a second one would need.",
        Fact.REPEAT_RAISES,
        unless=Fact.STRICT,
        note="Repeated or interleaved calls are refused: {error}",
    ),
    Rule(
        "refused_double_backward",
        "A double backward may refuse an input that its author did not promise.",
        Fact.DOUBLE_BACKWARD_RAISES,
        unless=Fact.EXAMPLE | Fact.PROMISED | Fact.STRICT,
        note="The double backward refuses some inputs: {error}",
    ),
    Rule(
        "refused_mode",
        "A kernel need not run in a mode that was not asked for by name.",
        Fact.MODE_RAISES,
        unless=Fact.MODE_PROMISED | Fact.STRICT,
        refusal="{claim}: {error}",
    ),
    Rule(
        "refused_fake",
        "A fake kernel may refuse an input, unless that mode was asked for by name.",
        Fact.FAKE_RAISES,
        unless=Fact.MODE_PROMISED | Fact.STRICT,
        note="{claim} on some inputs: {error}",
    ),
    Rule(
        "overlapping_write",
        "Writing to entries that share memory has no right answer.",
        Fact.OVERLAPPING,
        refusal="the forward writes to a tensor whose entries share memory",
    ),
    Rule("subgradient", "At a kink, any value between the slopes is valid.", Fact.KINK),
    Rule("jump", "At a jump, rounding decides which side a kernel takes.", Fact.JUMP),
    Rule("staircase", "Long steps take a fine staircase for a ramp.", Fact.STAIR),
    Rule(
        "along_constraint",
        "Where an input is normalised, only directions that keep it so have a derivative.",
        Fact.OFF_CONSTRAINT,
        unless=Fact.STRICT,
        note="The gradient of `{target}` is right only along the constraint that its example has.",
    ),
    Rule(
        "other_draws",
        "Which entry gets which random number is the kernel's choice.",
        Fact.OTHER_DRAWS,
        note="Where the kernel draws other random numbers than its oracle, the outputs are "
        "compared over many seeds, and the gradient with the kernel's own forward.",
    ),
    Rule(
        "narrow_forward",
        "Only a float64 example promises float64 arithmetic.",
        Fact.NARROW_FORWARD,
        unless=Fact.DOUBLE_EXAMPLE,
        note="{claim}, and is judged at the precision that it has.",
    ),
    Rule(
        "float32_inside",
        "A kernel that was shown in a narrower dtype may compute float64 in float32.",
        Fact.FITS_FLOAT32 | Fact.OTHER_DTYPE,
        unless=Fact.CONTRACT,
        note="The kernel computes float64 in float32, and is judged at that precision.",
    ),
    Rule(
        "two_approximations",
        "A constant cut to ten digits makes another function, with its own right gradient.",
        Fact.FITS_FLOAT32 | Fact.SELF_CONSISTENT,
        unless=Fact.CONTRACT,
        note="The kernel and the reference differ as two approximations do, by less than "
        "float32 resolves. The kernel's gradient fits its own forward in float64.",
    ),
    Rule(
        "float32_backward",
        "A backward that returns float32 numbers is held to their precision.",
        Fact.FITS_FLOAT32 | Fact.FLOAT32_VALUES,
    ),
    Rule(
        "callers_tolerance",
        "A tolerance that is passed to `gradcheck` means what it does in torch.",
        Fact.WITHIN_TOLERANCE,
    ),
    Rule(
        "edge_of_domain",
        "A zero that the example did not show may lie where the function ends.",
        Fact.BESIDE_JUMP | Fact.UNSEEN_ZERO,
        refusal="the point is on the edge of the function's domain",
    ),
    Rule(
        "surrogate_reference",
        "A reference defines its gradient, even one that is not its derivative.",
        Fact.ORACLE,
        unless=Fact.CONTRACT,
        note="Finite differences are the odd one out for `{target}`: "
        "the reference's gradient is taken for a surrogate by design.",
    ),
    Rule(
        "surrogate_in_torch",
        "The closed form and stock torch together define a gradient.",
        Fact.ORACLE | Fact.FRAMEWORK_AGREES,
        note="Finite differences are the odd one out for `{target}`: "
        "the reference's gradient is taken for a surrogate by design.",
    ),
    Rule(
        "wider_output",
        "A fused loss often returns float32, and a named reference cannot be edited.",
        Fact.WIDER_OUTPUT | Fact.NAMED_REFERENCE,
    ),
    Rule(
        "repaired_broadcast",
        "Autograd sums a broadcast gradient, and a kernel may count on it.",
        Fact.REPAIRED | Fact.OTHER_RANK,
        unless=Fact.CONTRACT,
    ),
    Rule(
        "repaired_by_autograd",
        "The gradient that arrives is right, and only a contract promises more.",
        Fact.REPAIRED,
        unless=Fact.CONTRACT,
        note="Autograd silently repairs a gradient: {claim}.",
    ),
    Rule("buffer", "A module's buffers are there to be updated.", Fact.BUFFER),
    Rule(
        "in_place",
        "A kernel that returns the tensor it overwrote works in place by design.",
        Fact.IN_PLACE,
        unless=Fact.CONTRACT,
        note="The kernel works in place on `{target}`.",
    ),
    Rule(
        "state_argument",
        "Running statistics may be passed as arguments.",
        Fact.STATE,
        unless=Fact.CONTRACT,
        note="The forward updates `{target}`, which is taken for a buffer.",
    ),
    Rule(
        "asked_to_overwrite",
        "A flag such as `inplace` asks for the write, and the example did not set it.",
        Fact.ASKED_TO_OVERWRITE,
    ),
    Rule(
        "waived_overwrite",
        "Waiving an overwritten input waives what a second backward makes of it.",
        Fact.WAIVED_OVERWRITE,
    ),
    Rule("few_samples", "A few rounding samples may miss an entry's spread.", Fact.FEW_SAMPLES),
    Rule(
        "varying_order",
        "Sums in a varying order land on either side of the tolerance.",
        Fact.MARGINAL | Fact.ONCE,
    ),
    Rule(
        "unlucky_values",
        "Among thousands of cases, honest rounding now and then just passes the tolerance.",
        Fact.MARGINAL | Fact.ONE_SEED,
    ),
    # The two conventions. They alone let a wrong answer pass, and the result says so.
    Rule(
        "constant_table",
        "Rotation tables and additive masks are constants, if no input is marked.",
        Fact.TABLE,
        unless=Fact.STRICT,
        unreached="the gradient of `{target}`, which has none and is taken for a constant table; "
        "set `requires_grad` on it to have it checked",
    ),
    OTHER_RANK := Rule(
        "other_rank",
        "At another rank or broadcast, kernel and reference may be different functions.",
        Fact.FORWARD | Fact.OTHER_RANK | Fact.HAS_REFERENCE,
        unless=Fact.STRICT,
        refusal="the forward differs from the reference at another rank or broadcast",
        unreached="other ranks or broadcasts than the example's, where the forward differs from "
        "the reference; `strict=True` makes that a failure",
    ),
)


def rule_for(facts: Fact) -> Rule | None:
    rules = [OTHER_RANK] if Fact.FATAL in facts else RULES  # a death or a hang is no refusal
    return next((each for each in rules if each.needs in facts and not each.unless & facts), None)


Verdict = Literal["pass", "fail", "inconclusive", "unsupported", "skipped", "known", "crash"]

WORST_FIRST: tuple[Verdict, ...] = (
    "crash",
    "fail",
    "inconclusive",
    "unsupported",
    "known",
    "pass",
    "skipped",
)
SUCCESSFUL: frozenset[Verdict] = frozenset({"pass", "known"})
FAILING: frozenset[Verdict] = frozenset({"fail", "crash"})
UNJUDGED: frozenset[Verdict] = frozenset({"inconclusive", "unsupported"})
# Any of these spoils a run. Refusing one dtype does not spoil a pass in another.
BLOCKING: frozenset[Verdict] = FAILING | {"inconclusive"}


def verdict_of(*, fails: bool, is_known: bool, is_refused: bool, is_judged: bool) -> Verdict:
    """Of one operator on one device in one dtype.

    `is_refused`: it took no case at all. `is_judged`: the example ran, and every input and output
    was judged.
    """
    if fails:
        return "fail"
    if is_known:
        return "known"
    if is_refused:
        return "unsupported"
    return "pass" if is_judged else "inconclusive"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=urgency, default="skipped")


def urgency(verdict: Verdict) -> float:
    """Lower is worse. "unsupported" matters only where nothing passes."""
    is_minor = verdict == "unsupported"
    return WORST_FIRST.index("pass") + 0.5 if is_minor else WORST_FIRST.index(verdict)


def succeeds(verdicts: Collection[Verdict], strict: bool = False) -> bool:
    """Something was checked, and nothing blocks. If `strict`, nothing is unsupported either."""
    return worst(verdicts) in SUCCESSFUL and not (strict and UNJUDGED.intersection(verdicts))
