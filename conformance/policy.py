"""What the facts mean: every rule that excuses a failure, and which verdicts are a success.

A failure stands unless a rule here matches its facts. Nor is a case refused, an oracle made to
follow the kernel or a verdict changed without one. A result counts each rule that applied.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from conformance.facts import Fact

Verdict = Literal["pass", "fail", "inconclusive", "unsupported", "skipped", "known", "crash"]
# A check that could not have seen a relative error of this size is no pass.
COARSEST_RESOLUTION = 0.25


@dataclass(frozen=True)
class Rule:
    """A reason to excuse the failures that have certain facts.

    In its texts, {target}, {claim}, {stage} and {error} are filled in from the failure.
    """

    name: str
    reason: str
    needs: Fact  # all of these
    unless: Fact = Fact.NONE  # any of these
    note: str = ""  # what the user is told
    refusal: str = ""  # set if the whole case then counts as refused
    unreached: str = ""  # what a pass then does not cover
    verdict: Verdict | None = None  # in an audit, what the result of one call then becomes


# The first rule that matches applies.
RULES = (
    # Cases that have no right answer, or that the kernel never got. `strict` does not affect these.
    Rule(
        "refused_by_contract",
        "A contract may say that a call raises.",
        Fact.BY_CONTRACT,
        refusal="{claim}",
    ),
    Rule(
        "uninterpretable",
        "What the interpreter or the emulation cannot run says nothing about the kernel.",
        Fact.UNINTERPRETABLE,
        refusal="{claim}",
    ),
    Rule(
        "launch_budget",
        "A Triton kernel is slow to compile for each specialisation, and slow to interpret.",
        Fact.OVER_BUDGET,
        refusal="{claim}",
        unreached="the cases that would cost Triton too much; `deep` has more room",
    ),
    Rule(
        "needs_gpu",
        "Code that launches Triton kernels commonly refuses CPU tensors first.",
        Fact.NO_LAUNCH | Fact.EXAMPLE,
        refusal="the {stage} raises {error}",
    ),
    Rule(
        "no_oracle",
        "Where the oracle raises, nothing says what the answer is.",
        Fact.ORACLE_RAISES,
        refusal="{claim}",
    ),
    Rule(
        "outside_reference",
        "Where the reference is not finite, the function is not defined.",
        Fact.NOT_FINITE | Fact.HAS_REFERENCE,
        refusal="the forward is not finite there",
    ),
    Rule(
        "outside_example",
        "With no reference, the forward says whether it is defined outside the example's range.",
        Fact.NOT_FINITE | Fact.OUT_OF_RANGE,
        refusal="the forward is not finite there",
    ),
    Rule(
        "refused_range",
        "With no reference, a forward that raises outside the example's range is undefined there.",
        Fact.RAISES | Fact.OUT_OF_RANGE,
        unless=Fact.HAS_REFERENCE | Fact.BACKWARD,
        refusal="the {stage} raises {error}",
    ),
    Rule(
        "overlapping_write",
        "Writing to entries that share memory has no right answer.",
        Fact.OVERLAPPING,
        refusal="the forward writes to a tensor whose entries share memory",
    ),
    Rule(
        "withheld",
        "A call that might corrupt memory through no fault of the kernel's is not made.",
        Fact.UNSAFE,
        refusal="{claim}",
    ),
    Rule(
        "recorded_shapes",
        "An audit knows which kinds of call a model makes, and makes no others.",
        Fact.NOT_MADE | Fact.RECORDED,
    ),
    Rule(
        "stated_shapes",
        "A domain that states every shape has said which tensors there are.",
        Fact.NOT_MADE | Fact.PROMISED,
        unreached="{claim}, which the domain does not state",
    ),
    Rule(
        "unchecked_shapes",
        "Code that does not check its shapes would corrupt memory on a call that is not meant.",
        Fact.NOT_MADE | Fact.RAW,
        unreached="{claim}, since the kernel may not check its shapes; a `Domain` can state them",
    ),
    Rule(
        "crashed_before",
        "A crash is reported once, and the search goes on without the cases like it.",
        Fact.HAS_CRASHED,
        refusal="the kernel has crashed on this case, or on one like it",
    ),
    Rule(
        "out_of_memory",
        "The oracles need several times the kernel's memory, so a full device is not its fault.",
        Fact.NO_MEMORY,
        refusal="the device is out of memory",
    ),
    Rule(
        "unreached_backward",
        "Autograd runs no backward where no output requires a gradient.",
        Fact.UNREACHED_BACKWARD,
        refusal="the backward, which writes `.grad` itself, is not reached",
    ),
    # The kernel's own refusals. They all fail under `strict`.
    Rule(
        "not_finite",
        "With no reference, a forward that turns NaN may have left its domain.",
        Fact.NOT_FINITE,
        unless=Fact.STRICT,
        refusal="the forward is not finite there",
    ),
    Rule(
        "fatal_guess",
        "Compiled code seldom checks its arguments, and a guessed call may be invalid.",
        Fact.KILLS_CHILD,
        unless=Fact.STRICT,
        refusal="the kernel crashes or hangs on this guess",
    ),
    Rule(
        "ignored_dtype",
        "Code that takes raw pointers may take the dtype of its example for granted.",
        Fact.READS_BITS,
        unless=Fact.STRICT,
        unreached="wider dtypes, whose memory the kernel reads as if it held the tested one",
    ),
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
        "refused_guess",
        "A backward that raises on a guessed call is loud, and nobody has promised that call.",
        Fact.RAISES | Fact.GUESSED,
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
        "unasked_mode",
        "A kernel need not run under autocast, unless that mode is asked for.",
        Fact.MODE_RAISES | Fact.MODE_UNASKED,
        unreached="autocast, under which the kernel raises",
    ),
    Rule(
        "unasked_recomputation",
        "A backward that recomputes outside autocast is still right to autocast's precision.",
        Fact.RECOMPUTED | Fact.MODE_UNASKED,
        note='{claim}. `modes=["autocast"]` makes that a failure.',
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
        "other_function",
        "A reference that does not treat another rank as a batch says nothing about that rank.",
        Fact.FORWARD | Fact.OTHER_FUNCTION,
        unless=Fact.STRICT,
        refusal="the reference is another function at that rank or broadcast",
        unreached="the ranks or broadcasts at which the reference is another function",
    ),
    # Values that differ from the oracle's and are valid all the same, and writes that are meant.
    Rule("subgradient", "At a kink, any value between the slopes is valid.", Fact.KINK),
    Rule("jump", "At a jump, rounding decides which side a kernel takes.", Fact.JUMP),
    Rule(
        "bend_at_zero",
        "A tiny `eps` bends a formula at zero more sharply than its neighbours show.",
        Fact.BENT_AT_ZERO,
    ),
    Rule("other_step", "A step can be too long or too short for one entry.", Fact.OTHER_STEP),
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
        "half_inside",
        "A kernel that was shown in half precision need be no more precise than that in float32.",
        Fact.WIDENED | Fact.FITS_EXAMPLE | Fact.ROUNDED,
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
        unless=Fact.STRICT,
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
    Rule(
        "unmarked_input",
        "An input that the example leaves unmarked need get no gradient.",
        Fact.UNMARKED,
        unreached="the gradient of `{target}`, which the example does not ask for and the "
        "kernel does not give",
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
        "Running statistics, or an optimizer's state, may be passed as arguments.",
        Fact.STATE,
        unless=Fact.CONTRACT,
        note="The forward updates `{target}`, which is taken for state.",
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
        "Sums in a varying order land on either side of the allowance.",
        Fact.MARGINAL | Fact.ONCE,
    ),
    Rule(
        "unlucky_values",
        "Among thousands of cases, honest rounding now and then just exceeds the allowance.",
        Fact.MARGINAL | Fact.ONE_SEED,
    ),
    # Oracles that follow the kernel, allowances that widen, and checks that are repeated.
    Rule(
        "free_choice",
        "Which of tied scores is selected, and which way an eigenvector points, is arbitrary.",
        Fact.FREE_CHOICE,
    ),
    Rule(
        "dtype_constant",
        "A guard that is picked by dtype is part of the function in that dtype.",
        Fact.DTYPE_CONSTANT,
        note="Wider runs keep the constants that are picked for this dtype: {claim}.",
    ),
    Rule(
        "narrow_output",
        "An output cannot be more precise than its own dtype.",
        Fact.NARROW_OUTPUT,
        note="Outputs narrower than the inputs, as under autocast, set the precision.",
    ),
    Rule(
        "recorded_autocast",
        "A call that a step made under autocast has autocast's precision.",
        Fact.UNDER_AUTOCAST,
    ),
    Rule(
        "tail", "Where a function saturates, it rounds at the scale of its slope.", Fact.IN_A_TAIL
    ),
    Rule(
        "coarse_differences",
        "Differences resolve no more than the forward's real precision.",
        Fact.COARSE_FORWARD,
    ),
    Rule(
        "half_overflow",
        "Float16 is so narrow that a right formula may leave its range.",
        Fact.HALF_OVERFLOW,
    ),
    Rule(
        "no_tangent_rule",
        "A custom operator cannot have a forward rule, unless it is written by hand.",
        Fact.NO_TANGENT_RULE,
        unless=Fact.MODE_PROMISED,
        note="Forward mode gives a zero tangent, since `torch.library` has no such rule.",
    ),
    Rule(
        "stacked_activations",
        "A module may keep activations for backwards that the check never ran.",
        Fact.AFTER_STACKING,
    ),
    # What an audit makes of one call or module.
    Rule(
        "unrepeatable_call",
        "A call that worked in the step and raises alone depends on something that was not kept.",
        Fact.NOT_REPEATABLE,
        verdict="inconclusive",
    ),
    Rule(
        "further_call",
        "Once one call has resolved every gradient, a further one need only not be wrong.",
        Fact.RESOLVED_ELSEWHERE,
        verdict="pass",
    ),
    Rule(
        "unjudged_module",
        "A module is only suspected, so one that cannot be judged is listed.",
        Fact.UNJUDGED_MODULE,
        verdict="skipped",
    ),
    Rule(
        "outside_the_step",
        "A run meets other sizes and values, but no other layouts, subsets or repeated backwards.",
        Fact.OUTSIDE_STEP,
        unless=Fact.STRICT,
    ),
    Rule(
        "unchecked_by_name",
        "The settings may accept that a kernel cannot be judged.",
        Fact.UNCHECKED,
        verdict="skipped",
    ),
    Rule(
        "stock_module",
        "Only a module's gradient is in question; how its stock operators round is not.",
        Fact.BESIDE_GRADIENT,
    ),
    # A convention, which takes the author's intention from the values.
    Rule(
        "constant_table",
        "Rotation tables and additive masks are constants, if no input is marked.",
        Fact.TABLE,
        unless=Fact.STRICT,
        unreached="the gradient of `{target}`, which has none and is taken for a constant table; "
        "set `requires_grad` on it to have it checked",
    ),
)


def rule_for(facts: Fact) -> Rule | None:
    """Return the first rule that excuses a failure with these facts, if there is one."""
    if Fact.FATAL in facts:  # a process has died or hung, which only a wrong rank can excuse
        facts &= Fact.FORWARD | Fact.OTHER_FUNCTION | Fact.STRICT
    return next((rule for rule in RULES if rule.needs in facts and not rule.unless & facts), None)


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
    """Return the verdict on one operator, on one device, in one dtype.

    `is_refused` means that it took no case at all. `is_judged` means that the example ran, and that
    every input and output was judged.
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
    """Return a key that sorts the worst verdict first, with "unsupported" just after "pass"."""
    is_minor = verdict == "unsupported"
    return WORST_FIRST.index("pass") + 0.5 if is_minor else WORST_FIRST.index(verdict)


def succeeds(verdicts: Collection[Verdict], strict: bool = False) -> bool:
    """Return whether something passed and nothing blocks. If `strict`, "unsupported" blocks."""
    return worst(verdicts) in SUCCESSFUL and not (strict and UNJUDGED.intersection(verdicts))
