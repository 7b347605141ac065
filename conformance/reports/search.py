"""The texts that the page's search box looks through."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.results import Result


@dataclass
class SearchIndex:
    """Each distinct text once, since the results of a run share most of theirs."""

    _numbers: dict[str, int] = field(default_factory=dict)

    def add(self, result: Result) -> list[int]:
        """Where in `texts` this result's are."""
        texts = dict.fromkeys(filter(None, _texts_of(result)))
        return [self._numbers.setdefault(text, len(self._numbers)) for text in texts]

    @property
    def texts(self) -> list[str]:
        """One line each."""
        return [" ".join(text.split()) for text in self._numbers]


def _texts_of(result: Result) -> Iterator[str]:
    for finding in (*result.findings, *result.known, *result.waived, *result.fixed):
        yield from (finding.check, finding.target, finding.message, finding.reason)
        yield from (finding.code, finding.exception, *finding.trigger)
    yield from (*result.notes, *result.unreached, *result.locations, *result.modes)
    if result.allow:
        yield from ("waived waiver", *result.allow)
    if result.verdict == "unsupported":
        yield from (refusal.reason for refusal in result.refusals)
