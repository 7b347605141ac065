"""What calibration learnt of the kernel, where that is a failure or worth a note."""

from conformance.facts import Fact
from conformance.judging.case_result import CaseResult, Failure, Passed, Symptom, result_of
from conformance.judging.evaluation import Evaluation


def run(evaluation: Evaluation) -> CaseResult:
    context, failures = evaluation.context, []
    if not evaluation.is_first:
        return Passed()
    if context.output_roundoff:
        evaluation.note("Outputs narrower than the inputs, as under autocast, set the precision.")
    for constants in filter(None, [context.kernel_constants, context.reference_constants]):
        shown = ", ".join(dict.fromkeys(f"{each:.3g}" for each in constants.values()))
        evaluation.note(f"Wider runs keep the constants that are picked for this dtype: {shown}.")
    if context.is_unrepeatable:
        evaluation.note(
            "The forward differs from call to call under one seed, so no gradient can be "
            "compared. Draw random numbers from torch's generator, or take a seed argument."
        )
    # With a reference, the values themselves show it.
    if context.is_narrow and not context.has_reference:
        claim = "The forward computes in a narrower dtype than that of its inputs"
        facts = Fact.NARROW_FORWARD
        failures.append(Failure("precision", "output", claim, Symptom.COARSE, facts=facts))
    return result_of(failures)
