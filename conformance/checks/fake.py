"""`fake`: each custom operator that a case runs does what its fake kernel and its schema say."""

from conformance.boundary import Raised, Stage
from conformance.checks.case_result import CaseResult, Failure, Passed, Symptom, result_of
from conformance.checks.context import MEDIUM
from conformance.checks.evaluation import Evaluation
from conformance.errors import one_line
from conformance.execution.fakes import FakeComparison
from conformance.execution.observation import rerun
from conformance.facts import Fact


def run(evaluation: Evaluation) -> CaseResult:
    context = evaluation.context
    if "fake" not in context.modes or evaluation.size > MEDIUM:
        return Passed()
    is_promised = "fake" in context.promised_modes
    comparison = FakeComparison(needs_fake=is_promised)
    rerun(context.kernel(evaluation.case), evaluation.case, mode=comparison)
    if comparison.compared and not comparison.errors:
        evaluation.modes.append("fake")
    failures = [Failure("fake", k, claim, Symptom.FAKE) for k, claim in comparison.faults.items()]
    for name, error in comparison.errors.items():
        claim, detail = f"The fake kernel of `{name}` raises", f"It raises {one_line(error)}"
        facts, raised = (
            Fact.of(FAKE_RAISES=True, MODE_PROMISED=is_promised),
            Raised(Stage.FORWARD, error),
        )
        failures.append(
            Failure("fake", name, claim, Symptom.FAKE, detail, facts=facts, raised=raised)
        )
    return result_of(failures)
