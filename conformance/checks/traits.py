"""What calibration learnt of the kernel, where that is a failure or worth a note."""

from conformance.checks.case_result import CaseResult, Failure, Passed, Symptom, result_of
from conformance.checks.evaluation import Evaluation
from conformance.facts import Fact


def run(evaluation: Evaluation) -> CaseResult:
    context, failures = evaluation.context, []
    if not evaluation.is_first:
        return Passed()
    if context.output_roundoff:
        claim = "The output has a narrower dtype than the inputs"
        failures.append(Failure("precision", "output", claim, facts=Fact.NARROW_OUTPUT))
    for constants in filter(None, [context.kernel_constants, context.reference_constants]):
        shown = ", ".join(dict.fromkeys(f"{each:.3g}" for each in constants.values()))
        failures.append(Failure("forward", shown, shown, facts=Fact.DTYPE_CONSTANT))
    if (
        context.operator.discovered.recorded
        and context.operator.discovered.recorded.autocast
        and not context.is_double
    ):
        claim = "The call has the precision of autocast"
        failures.append(Failure("precision", "output", claim, facts=Fact.UNDER_AUTOCAST))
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
