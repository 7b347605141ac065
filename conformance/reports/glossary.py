"""What the reports' words mean, for a reader who has not seen the manual."""

from conformance.policy import RULES, Verdict

MEANINGS: dict[Verdict, str] = {
    "crash": "The kernel killed or hung its process.",
    "fail": "A check found a fault.",
    "inconclusive": "Something could not be judged, so nothing is proven.",
    "unsupported": "Every case was refused, so nothing is proven.",
    "known": "Only listed known failures were found.",
    "pass": "Every judged case was right.",
    "skipped": "Not checked.",
}
TERMS = {
    "judged": "A case is one call of the kernel. It is judged when its answer was compared so "
    "closely that a wrong one would have shown.",
    "allowance": "The allowance is the largest error that rounding explains. It is worked out for "
    "each case, so an error just under it is still right.",
    "oracle": "An oracle is an independent source of the right answer: a formula (analytic), the "
    "reference or stock torch (framework), finite differences (numerical), or the kernel itself in "
    "a wider dtype.",
    "refused": "A case is refused when it lies outside what the kernel or its reference takes. "
    "That is not a wrong answer. “The forward” and “the backward” are the kernel's.",
}
EXCUSES = {rule.name: rule.reason for rule in RULES}
# By the labels that `Result.unjudged` stores.
WHY_UNJUDGED = {
    "no output is differentiable": "There was no gradient to compare.",
    "a gradient of zero would have passed": "The true gradient is empty, zero or within rounding "
    "of zero, so agreeing with it proves nothing.",
    "the reference overflows the dtype": "No kernel can be held to a right answer there.",
    "the point is a kink or a jump": "The function has no single derivative there.",
    "the forward differs from call to call": "Two calls could not be compared.",
    "a further call raised": "A check had to run the case again, and could not.",
    "the call is too costly": "It takes far more work than the example.",
}
