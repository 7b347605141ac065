"""`replicas`: where an output or a gradient exists more than once, all must be the same."""

from collections.abc import Iterator
from dataclasses import replace

from conformance.checks.case_result import CaseResult, Failure, Symptom, result_of, subject
from conformance.checks.copies_on_ranks import Replica, other_replicas
from conformance.checks.evaluation import Evaluation
from conformance.execution.function import Answer
from conformance.facts import Fact
from conformance.oracles.mismatch import Part, parts


def run(evaluation: Evaluation) -> CaseResult:
    failures: dict[str, Failure] = {}
    for replica in other_replicas(evaluation):
        for failure in _departures(evaluation, replica):
            failures.setdefault(failure.target, failure)
    for adapter in evaluation.context.operator.discovered.adapters:
        adapter.differing.clear()
    return result_of([each for name, each in failures.items() if name not in evaluation.wrong])


def _departures(evaluation: Evaluation, replica: Replica) -> Iterator[Failure]:
    problem = evaluation.problem
    first, other = (
        parts(Answer(each.outputs, {**problem.filled(each)}))
        for each in (evaluation.seen.answer, replica.answer)
    )
    here, there = map(replica.adapter.replica_name, (replica.number, 0))
    for key, expected in first.items():
        if key in other and (comparison := problem.compare(key, other[key], expected)).is_wrong:
            mismatch = problem.mismatch(key, other[key], expected, comparison)
            yield Failure(
                "replicas",
                key[1],
                f"{subject(key)} is not the same {here} as {there}",
                Symptom.VALUE,
                facts=Fact.of(FORWARD=key[0] is Part.OUTPUT),
                mismatch=replace(mismatch, expected={there: expected[mismatch.index].item()}),
                wrapping=replica.wrapping,
            )
