"""The options' values: each alone, then every pair, and every triple where there are few."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice, product

from conformance.declaration.draw import Axis, Label
from conformance.generator.recipe import Choices
from conformance.search.proposal import Proposal, Stream

_FEW = 24  # combinations, each of which then gets a case of its own
_MOST_TRIPLES = 200
Departure = tuple[str, Label]


def combine(options: Sequence[Axis], beside: Sequence[Choices], budget: int) -> Stream[int]:
    """Each also runs at the example's size, and each single value `beside` these other choices.

    Returns how many cases were left out.
    """
    singles = [(axis.name, label) for axis in options for label in axis.others]
    accepted = []
    for name, label in singles[:budget]:
        evaluation = yield Proposal({name: label})
        if evaluation is None or not evaluation.refusal:
            accepted.append((name, label))
    pairs, triples = _tuples(accepted, 2), _tuples(accepted, 3)
    wanted = pairs + (triples if len(triples) <= _MOST_TRIPLES else [])
    pending = wanted if len(wanted) <= _FEW else list(_packed(wanted))
    judged = [dict([each]) for each in accepted]
    for row in islice(_draining(pending), max(budget - len(singles), 0)):
        evaluation = yield Proposal(row)
        if evaluation is None or not evaluation.refusal:
            judged.append(row)
        elif len(row) > 3:  # two of its values may not go together, so the others get their turn
            items = list(row.items())
            thirds = [items[start::3] for start in range(3)]
            pending += [dict(chain(*two)) for two in combinations(thirds, 2)]
    for row in judged:
        yield Proposal(row, is_of_example_size=True)
    for other, (name, label) in islice(product(beside, accepted), budget):
        yield Proposal({**other, name: label})
    return len(pending) + len(singles[budget:])


def _draining(pending: list[dict[str, Label]]) -> Iterator[dict[str, Label]]:
    while pending:
        yield pending.pop(0)


def _tuples(departures: list[Departure], size: int) -> list[dict[str, Label]]:
    return [row for each in combinations(departures, size) if len(row := dict(each)) == size]


def _packed(wanted: list[dict[str, Label]]) -> Iterator[dict[str, Label]]:
    """A few rows that hold them all between them."""
    while wanted:
        row: dict[str, Label] = {}
        for each in wanted:
            if all(row.get(name, label) == label for name, label in each.items()):
                row |= each
        wanted = [each for each in wanted if not each.items() <= row.items()]
        yield row
