"""Holding what an optimizer received against the sum of its step's backwards, over all ranks."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.linalg import norm

from conformance.audit.sketch_arrays import Sketch, is_finite, slope
from conformance.audit.step_records import BEFORE_RECORDING, GradientRecord, StepRecord
from conformance.dtypes import ALL, roundoff, smallest_subnormal

_LEAST_ROUNDOFF = 2.0**-16  # well above float32's, for sums in any order
_ROUNDOFFS = 4  # for each addend, in quadrature
_SAME_FACTOR, _SAME_SKETCH = 0.02, 2.0**-12  # relative


class Departure(NamedTuple):
    """How one gradient is not the sum that it should be."""

    kind: str  # "stale", "wiped", "rescaled", "unreduced", "changed", "replicas" or "clipped"
    size: float = 0.0  # the factor if it is rescaled, and else any relative error
    backwards: tuple[int, ...] = ()  # those that were wiped


@dataclass
class GradientSum:
    """One parameter's whole gradient in one step, and what the ranks' backwards gave it."""

    received: Sketch  # as the optimizer got it
    unclipped: Sketch
    # By backward. If some ranks computed the very same, there is a second sum that has them once.
    addends: list[dict[int, Sketch]]
    own: dict[int, Sketch]  # of the first rank alone
    unit: float  # the roundoff of one addition
    floor: float  # the error that underflow may make
    noise: float = 0.0  # the size of the addends, whatever cancels in their sum

    def candidates(self) -> Iterator[tuple[tuple[int, ...], Sketch]]:
        """Yield the sums that are left after clearing at some time, each with what was cleared."""
        for addends in self.addends:
            numbers, total = sorted(addends), np.zeros_like(self.received)
            sums = [(tuple(numbers), total)]
            for position in reversed(range(len(numbers))):
                total = total + addends[numbers[position]]
                sums.append((tuple(numbers[:position]), total))
            yield from reversed(sums)

    def fits(self, wanted: Sketch, factor: float, extra: Sketch = 0.0) -> bool:
        """Return whether the unclipped gradient is `factor * wanted + extra`, up to rounding."""
        size = max(abs(factor) * self.noise, float(norm(self.unclipped)))
        allowed = self.unit * size + self.floor
        return bool(norm(self.unclipped - factor * wanted - extra) <= allowed)

    def own_factor(self, wanted: Sketch) -> float | None:
        """Return the factor by which the gradient is a multiple of this sum, if it is one."""
        factor = slope(self.unclipped, wanted)
        return factor if factor and self.fits(wanted, factor) else None

    def holds_also(self, left: Sketch, wanted: Sketch, usual_factor: float) -> bool:
        """Return whether the gradient is a multiple of its sum, on top of what a step has left.

        Two steps may have nearly the same gradient, and then only the factor gives that away.
        """
        if left.shape != wanted.shape:
            return False
        factors = [usual_factor]
        if not self.own_factor(wanted):
            factors.append(slope(self.unclipped - left, wanted))
        # If half of it would fit as well, it is too small to tell.
        return any(
            self.fits(wanted, factor, left) and not self.fits(wanted, factor, left / 2)
            for factor in factors
        )


@dataclass
class StepSums:
    """What the comparisons of one step have shown."""

    factor: float = 1.0
    departures: dict[str, Departure] = field(default_factory=dict)
    received: dict[str, Sketch] = field(default_factory=dict)  # of those that were compared
    used: set[int] = field(default_factory=set)  # the backwards that are in some gradient
    assigned: list[str] = field(default_factory=list)  # their gradients came from no backward
    unreadable: list[str] = field(default_factory=list)
    not_finite: list[str] = field(default_factory=list)
    has_skipped: bool = False  # a gradient that was not finite was cleared before the step


def _is_same(first: Sketch, second: Sketch) -> bool:
    """Return whether two ranks have the same sketch. One that is missing stands for zeros."""
    if first is None or second is None:
        return not np.any(first) and not np.any(second)
    return first.shape == second.shape and bool(norm(first - second) <= _SAME_SKETCH * norm(first))


def replica_groups(steps: list[StepRecord]) -> dict[str, list[list[int]]]:
    """Return for each parameter the groups of ranks that begin with the same piece of it.

    Constant weights, such as a bias of zeros, may well be equal by chance. They count only on
    ranks that share other weights: any for ones, and all for zeros.
    """
    groups: dict[str, list[list[int]]] = defaultdict(list)
    for rank, step in enumerate(steps):
        for name, own in step.gradients.items():
            if own.extremes is None:
                continue
            for group in groups[name]:
                other = steps[group[0]].gradients[name]
                if own.piece and other.piece and own.piece.offsets == other.piece.offsets:
                    if np.array_equal(own.weights, other.weights):
                        group.append(rank)
                        break
            else:
                groups[name].append([rank])

    def extremes(name: str, group: list[int]) -> Any:
        return steps[group[0]].gradients[name].extremes

    varied = [
        group for name in groups for group in groups[name] if np.ptp(extremes(name, group)) != 0
    ]

    def is_replicated(name: str, group: list[int]) -> bool:
        shares = [set(group) <= set(other) for other in varied if group[0] in other]
        is_zero = not np.any(extremes(name, group))
        return all(shares) or (any(shares) and not is_zero)

    return {
        name: [group for group in groups[name] if len(group) > 1 and is_replicated(name, group)]
        for name in groups
    }


def compare_sums(
    steps: list[StepRecord], replicas: dict[str, list[list[int]]], previous: StepSums | None
) -> StepSums:
    """Compare one step, given each rank's record of it, and the same optimizer's step before."""
    sums, comparisons = StepSums(), dict[str, list[GradientSum]]()
    sums.has_skipped = _drop_skipped_backwards(steps)
    for name in dict.fromkeys(name for step in steps for name in step.gradients):
        held = {
            rank: step.gradients[name] for rank, step in enumerate(steps) if name in step.gradients
        }
        produced = [addend for history in held.values() for addend in history.produced.values()]
        received = {rank: history.received for rank, history in held.items()}
        if not all(map(is_finite, [*produced, *received.values()])):
            sums.not_finite.append(name)
        elif not all(history.piece for history in held.values()):
            sums.unreadable.append(name)
        elif any(_disagree(received, group) for group in replicas.get(name, ())):
            clipped = {rank: each.clippings[0] for rank, each in held.items() if each.clippings}
            before = {rank: clipping.before for rank, clipping in clipped.items()}
            was_same = before and not any(_disagree(before, group) for group in replicas[name])
            sums.departures[name] = Departure("clipped" if was_same else "replicas")
        elif produced or any(map(np.any, received.values())):
            comparisons[name] = list(_comparisons(held))
            continue
        sums.used.update(number for history in held.values() for number in history.produced)
    sums.factor = _common_factor(list(chain.from_iterable(comparisons.values())))
    for name, (first, *others) in comparisons.items():
        sums.received[name] = first.received
        _judge(name, first, sums, previous)
        for comparison in others:  # the step before has kept only the first rank's gradient
            _judge(name, comparison, sums, None)
    return sums


def _drop_skipped_backwards(steps: list[StepRecord]) -> bool:
    """Drop the backwards of a step that overflowed and was skipped. Return whether there was one.

    Nothing marks the end of a step that is skipped but the clearing of its gradients.
    """
    histories = [history for step in steps for history in step.gradients.values()]
    overflowed = [
        number
        for history in histories
        for number, addend in history.produced.items()
        if not is_finite(addend)
    ]
    if not overflowed or not all(is_finite(history.received) for history in histories):
        return False
    writes = [after for history in histories for after in history.writes.values()]
    if not (clearings := [after for after in writes if max(overflowed) <= after < steps[0].after]):
        return False
    last = min(clearings)
    for history in histories:
        history.produced = {n: addend for n, addend in history.produced.items() if n > last}
        history.clippings = [clipping for clipping in history.clippings if clipping.backward > last]
    return True


def _disagree(by_rank: dict[int, Sketch], group: list[int]) -> bool:
    sketches = [by_rank[rank] for rank in group if rank in by_rank]
    return not all(_is_same(sketches[0], other) for other in sketches[1:])


def _comparisons(held: dict[int, GradientRecord]) -> Iterator[GradientSum]:
    """Yield a comparison for each group of ranks that end up with the same whole gradient."""
    sketches = (
        sketch
        for history in held.values()
        for sketch in (history.received, *history.produced.values())
        if sketch is not None
    )
    zero = np.zeros_like(next(sketches))

    def whole(rank: int, part: Callable[..., Sketch]) -> Sketch:
        """Return the sum of one sketch over the ranks that share a tensor with this one."""
        piece = held[rank].piece
        ranks = piece.ranks if piece and piece.ranks else [rank]
        pieces = (part(held[other]) for other in ranks if other in held)
        return sum((each for each in pieces if each is not None), zero)

    groups: list[tuple[Sketch, list[int]]] = []
    for rank, history in held.items():
        received = whole(rank, lambda each: each.received)
        alike = (
            ranks
            for other, ranks in groups
            if held[ranks[0]].size == history.size and _is_same(received, other)
        )
        if (ranks := next(alike, None)) is None:
            groups.append((received, ranks := []))
        ranks.append(rank)
    for received, ranks in groups:
        histories = [held[rank] for rank in ranks]
        clippings = [
            (
                whole(ranks[0], lambda each, at=position: each.clippings[at].before),
                whole(ranks[0], lambda each, at=position: each.clippings[at].after),
            )
            for position in range(min(len(history.clippings) for history in held.values()))
        ]
        yield _comparison(histories, received, clippings, is_reduced=len(held) > 1)


def _comparison(
    histories: list[GradientRecord],
    received: Sketch,
    clippings: list[tuple[Sketch, Sketch]],
    is_reduced: bool,
) -> GradientSum:
    """Return the comparison for ranks that share a gradient, with what clipping took added back."""
    produced = [history.produced for history in histories]
    whole = [each for each in histories if each.piece and not each.piece.ranks]
    plain = [each.clippings[-1] for each in whole if each.clippings]
    if any(not _is_same(each.before, plain[0].before) for each in plain):
        # Each rank has clipped its own gradient, before the reduction.
        latest = max((number for addends in produced for number in addends), default=0)
        produced, clippings = [{latest: each.after} for each in plain], []
    distinct: list[dict[int, Sketch]] = []
    for addends in produced:
        if not any(_are_same_addends(addends, other) for other in distinct):
            distinct.append(addends)
    sums = [_added(produced)] + ([_added(distinct)] if len(distinct) < len(produced) else [])
    dtypes = {dtype for history in histories for dtype in history.dtypes if dtype in ALL}
    # A reduction may round to bfloat16 on its way, unseen.
    units = [*map(roundoff, dtypes), roundoff(torch.bfloat16) * is_reduced, _LEAST_ROUNDOFF]
    count = sum(map(len, produced)) + 1
    unit = _ROUNDOFFS * max(units) * math.sqrt(count)
    tiniest = max(map(smallest_subnormal, dtypes), default=0)
    floor = tiniest * math.sqrt(histories[0].size * count)
    noise = math.hypot(*(norm(addend) for addends in produced for addend in addends.values()))
    comparison = GradientSum(received, received, sums, produced[0], unit, floor, noise)
    if clippings:
        before, after = (sum(each) for each in zip(*clippings, strict=True))
        last = clippings[-1][1]
        scaling = slope(received, last)  # since the clipping
        is_scaled = norm(received - scaling * last) <= unit * norm(received) + floor
        comparison.unclipped = received + (scaling if is_scaled else 1) * (before - after)
    return comparison


def _are_same_addends(first: dict[int, Sketch], second: dict[int, Sketch]) -> bool:
    return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)


def _added(produced: list[dict[int, Sketch]]) -> dict[int, Sketch]:
    total: dict[int, Sketch] = {}
    for addends in produced:
        for number, addend in addends.items():
            total[number] = total.get(number, 0) + addend
    return total


def _common_factor(comparisons: list[GradientSum]) -> float:
    """Return the factor that most gradients share. Of several, it is the nearest to 1."""
    factors = []
    # A single number is a multiple of anything, and ranks with equal addends allow two factors.
    clear = [each for each in comparisons if len(each.received) > 1 and len(each.addends) == 1]
    for comparison in clear or comparisons:
        fitting = (comparison.own_factor(wanted) for _, wanted in comparison.candidates())
        if factor := next(filter(None, fitting), None):
            factors.append(factor)
    factors.sort()

    def rank(factor: float) -> tuple[int, float]:
        margin = _SAME_FACTOR * abs(factor)
        support = bisect(factors, factor + margin) - bisect(factors, factor - margin)
        return support, -abs(math.log(abs(factor)))

    best = max(factors, key=rank, default=1.0)
    return float(np.median([f for f in factors if abs(f / best - 1) <= _SAME_FACTOR] or [best]))


def _judge(name: str, comparison: GradientSum, sums: StepSums, previous: StepSums | None) -> None:
    """Record in `sums` how one gradient departs from its sum, and which backwards it holds."""
    candidates = list(comparison.candidates())
    numbers = {number for addends in comparison.addends for number in addends}
    whole = candidates[0][1]
    left = previous.received.get(name) if previous else None
    if previous and left is not None and comparison.holds_also(left, whole, previous.factor):
        sums.departures[name] = Departure("stale")
        sums.used |= numbers
        return
    if not numbers:
        sums.assigned.append(name)
        sums.received.pop(name, None)
        return
    fitting = [each for each in candidates if comparison.fits(each[1], sums.factor)]
    if fitting:
        # Of sums that rounding cannot tell apart, the one that has lost least is taken.
        cleared = min((cleared for cleared, _ in fitting), key=len)
        sums.used |= numbers.difference(cleared)
        if wiped := tuple(number for number in cleared if number != BEFORE_RECORDING):
            sums.departures.setdefault(name, Departure("wiped", backwards=wiped))
        return
    sums.used |= numbers
    own = sum(comparison.own.values(), np.zeros_like(whole))
    if factor := next(filter(None, (comparison.own_factor(each) for _, each in candidates)), None):
        sums.departures[name] = Departure("rescaled", factor / sums.factor)
    elif comparison.own_factor(own):
        sums.departures[name] = Departure("unreduced")
    else:
        error = norm(comparison.unclipped - sums.factor * whole)
        size = max(norm(comparison.unclipped), abs(sums.factor) * norm(whole))
        sums.departures[name] = Departure("changed", float(error / size))
