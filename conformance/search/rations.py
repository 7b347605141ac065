"""A costly kernel gets fewer cases in each part of the plan. The cost is a count, not a time."""

from statistics import fmean

from conformance.search.case_runner import CaseRunner
from conformance.search.proposal import Returned, Stream

_INTERCEPTED = 2  # what a primitive costs more, for each interceptor that it passes


class Rations:
    def __init__(self, runner: CaseRunner, primitives: int) -> None:
        """`primitives`: in one forward and backward of the plain case; 0 for no limit."""
        context = runner.context
        layers = (context.kernel_promotes, context.kernel_draws_narrow, context.kernel_constants)
        # With no reference, nearly all calls are wide runs.
        self.weight = 1 + _INTERCEPTED * sum(map(bool, layers)) * (not context.has_reference)
        self._runner, self._counts = runner, [primitives]

    def limited(
        self, stream: Stream[Returned], share: float, least: int, what: str
    ) -> Stream[Returned]:
        """The same stream. Past `least` cases and this share of the profile, none is run."""
        left, evaluation = share * self._runner.profile.primitives, None
        unreached = f"further {what}, as each call runs so many primitives; `deep` has more room"
        while True:
            try:
                proposal = stream.send(evaluation)
            except StopIteration as end:
                return end.value
            if left < 0 and least <= 0:
                evaluation = None
                if unreached not in self._runner.log.unreached:
                    self._runner.log.unreached.append(unreached)
            elif (evaluation := (yield proposal)) and self._counts[0]:
                # A solver's count varies with the values, and only some cases take one.
                if calls := evaluation.poison.cost.calls:
                    self._counts.append(calls)
                left -= self.weight * (calls or fmean(self._counts)) * evaluation.has_run
                least -= 1
