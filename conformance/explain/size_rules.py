"""At which sizes a failure shows: the simplest rule that further sizes bear out."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from operator import eq, gt, lt, ne
from typing import NamedTuple

from conformance.explain.counterexample import Condition, Counterexample
from conformance.explain.experiments import SEEDS, Experiments
from conformance.generator.recipe import Recipe

_BLOCKS = (4, 8, 16, 32, 64, 128)
_DEGENERATE = 2  # up to this extent, many a wrong formula happens to be right
_LARGE = 16
_MOST_HALVINGS = 6  # of a large extent, in search of one that is right
_RELATIONS = {"differs from": ne, "equals": eq, "is greater than": gt, "is less than": lt}
# At these two extents a relation is tested. The last two pairs tell it from a remainder.
_PAIRS = ((3, 3), (4, 3), (2, 3), (6, 6), (7, 6), (5, 6), (6, 3), (3, 6))


class SizeRule(NamedTuple):
    words: str  # that follow the name of the extent
    holds: Callable[[int], bool]
    tests: Sequence[int]  # the extents that would refute it, if it were wrong
    threshold: int = 0
    period: int = 0
    only_right: int = 0  # the one extent at which it does not hold


class Sweep:
    """Varies one extent of a failing case. Each length gets values of its own."""

    def __init__(
        self,
        experiments: Experiments,
        shrunk: Counterexample,
        name: str,
        fixed: Mapping[str, int] | None = None,  # extents that differ from the case's
    ) -> None:
        self._experiments, self._shrunk, self._name = experiments, shrunk, name
        self._extents, self._fixed = experiments.extents, dict(fixed or {})
        self._sizes = self._extents.of_case(shrunk.case) | self._fixed
        self._own, self._step = self._sizes[name], self._extents.step(name)
        usual = shrunk.case.call.draw.axes[name].plain
        self._plain = int(experiments.space.plain.choices.get(name, usual))
        self._seen: dict[int, bool] = {} if fixed else {self._own: True}  # whether it fails there
        partners = self._extents.resized(name, self._own)
        self._others = [other for other in self._sizes if other not in partners]

    def describe(self) -> Condition | None:
        """Return the rule for this extent, if some length is right and a rule fits."""
        own, failure = self._own, self._shrunk.failure
        others = [self._sizes[name] for name in self._others]
        likely_right = (self._plain, 64, own + 1, min(own, 3), *others)
        if False not in map(self._fails, likely_right):
            return None
        is_gradual = failure.check == "precision"  # rounding errors grow with no edge
        if not is_gradual and self._experiments.recurs(failure, self._recipe({})):
            if relation := self._relation():
                return relation
            if rule := self._rule(least=min(self._plain, _DEGENERATE + 1)):
                return self._product(rule) or self._beside_others(rule)
        return self._large(is_gradual)

    def listing(self) -> str:
        """Return the sizes that were tried, for when no rule fits, or nothing if all were wrong."""
        wrong = ", ".join(str(extent) for extent in sorted(self._seen) if self._seen[extent])
        right = ", ".join(str(extent) for extent in sorted(self._seen) if not self._seen[extent])
        seen = f"it was wrong at {wrong} and not at {right}"
        return f"Of the sizes tried for {self._name}, {seen}." if right else ""

    def _recipe(self, sizes: Mapping[str, int]) -> Recipe:
        choices = self._extents.all_resized({**self._fixed, **sizes})
        return self._shrunk.case.recipe.choosing(choices)

    def _fails_at(self, sizes: Mapping[str, int], seed: int = 0) -> bool | None:
        """Return whether it fails at these extents, or None if they are not taken exactly."""
        recipe = self._recipe(sizes).reseeded(4 * sum(sizes.values()) + seed)
        call = self._experiments.runner.specify(recipe)
        if call is None or not sizes.items() <= call.draw.taken.items():
            return None
        return self._experiments.has(self._shrunk.failure, recipe)

    def _fails(self, extent: int) -> bool | None:
        extent = math.ceil(extent / self._step) * self._step
        if extent not in self._seen and extent > 0:
            if (fails := self._fails_at({self._name: extent})) is not None:
                self._seen[extent] = fails
        return self._seen.get(extent)

    def _is_always(self, fails: bool, extent: int) -> bool:
        """Return whether several seeds agree, as bisection would otherwise follow its luck."""
        return all(self._fails_at({self._name: extent}, seed) is fails for seed in range(SEEDS))

    def _relation(self) -> Condition | None:
        """Return how a short extent must compare with another, if that decides it."""
        if self._own >= _LARGE:
            return None
        for other, (words, holds) in product(self._others, _RELATIONS.items()):
            if holds(self._own, self._sizes[other]) and all(
                self._fails_at({self._name: ours, other: theirs}) is holds(ours, theirs)
                for ours, theirs in _PAIRS
            ):
                return Condition(f"{self._name} {words} {other}", [self._name, other])
        return None

    def _rule(self, least: int) -> SizeRule | None:
        """Return the first rule that fits all sizes so far, and then passes its own tests."""

        def fits(rule: SizeRule) -> bool:
            # A failure counts at any size, but a pass at a degenerate one shows little.
            return all(
                rule.holds(extent) == fails
                for extent, fails in self._seen.items()
                if fails or extent >= least
            )

        for rule in self._rules(least):
            if fits(rule) and all(
                self._fails(test) is not None and fits(rule) for test in rule.tests
            ):
                return rule
        return None

    def _rules(self, least: int) -> Iterator[SizeRule]:
        """Yield the possible rules, the simplest first. The later ones take experiments to find."""
        own, plain, step = self._own, self._plain, self._step
        yield SizeRule(f"is {own}", lambda n: n == own, _around(own, step))
        divisors = (size for size in range(3, plain + 1) if plain % size == 0)
        for size in dict.fromkeys((2, *_BLOCKS, *divisors)):
            if size > step:
                yield from _by_remainder(size, step)
        tests: Sequence[int] = (4, 6, 12, 16, 17, 24, 32, 96)
        yield SizeRule("is not a power of two", lambda n: n.bit_count() > 1, tests)
        below = self._first_right(_shorter(own, step))
        if below >= least and (edge := self._edge(below, own)):
            tests = edge + 2 * step, edge + edge // 2, 2 * edge, 2 * edge + step
            words = f"is greater than {edge}"
            is_inclusive = (edge + 1).bit_count() == 1 and edge > _LARGE
            shown = f"is at least {edge + 1}" if is_inclusive else words
            yield SizeRule(shown, lambda n: n > edge, tests, edge)
            words = f"{words} and not a multiple of {edge}"
            yield SizeRule(words, lambda n: n > edge and n % edge > 0, (*tests, 3 * edge), edge)
        above = self._first_right(block for block in _BLOCKS if block > own)
        if above and (first := self._edge(above, own)):
            beyond = first + step, 2 * first + step
            yield SizeRule(f"is less than {first}", lambda n: n < first, beyond)
        tests = plain, *_around(plain, step)
        yield SizeRule(f"is not {plain}", lambda n: n != plain, tests, only_right=plain)

    def _first_right(self, extents: Iterable[int]) -> int:
        return next((extent for extent in extents if self._fails(extent) is False), 0)

    def _edge(self, right: int, wrong: int) -> int | None:
        """Return the right extent that lies next to a wrong one, between these two."""
        step = self._step if wrong > right else -self._step
        wrong = right + math.ceil((wrong - right) / step) * step  # the example's may lie between
        middle = right + step  # most faults of size begin just past a block
        while abs(wrong - right) > self._step:
            if (fails := self._fails(middle)) is None:
                return None
            right, wrong = (right, middle) if fails else (middle, wrong)
            middle = right + (wrong - right) // step // 2 * step
        return right if self._is_always(False, right) and self._is_always(True, wrong) else None

    def _product(self, own: SizeRule) -> Condition | None:
        """Return the rule for the number of rows or of elements, if that is what decides it."""
        factor = own.period if own.period % 2 else 2
        part, name = (own.threshold or own.period) // factor, self._name
        # Each is a length of this extent, and a factor by which the other one grows.
        points = [(part + self._step, factor), (part, factor)]
        if own.period:
            points += [(part, factor + 1), (part, 3 * factor)]
        factors = [
            other
            for other in (self._others if part else ())
            if all(
                self._fails_at({name: length, other: times * self._sizes[other]})
                is own.holds(length * times)
                for length, times in points
            )
        ]
        if not factors:
            return None
        names = [name, *factors]
        total = math.prod(self._sizes[factor] for factor in names)
        alone = Sweep(
            self._experiments, self._shrunk, name, {**dict.fromkeys(factors, 1), name: total}
        )
        if not alone._fails(total) or (rule := alone._rule(_DEGENERATE + 1)) is None:
            return None
        return Condition(f"{self._product_name(names)} {rule.words}", names)

    def _product_name(self, names: Sequence[str]) -> str:
        """Return what these extents multiply to, told by which axes of a tensor grow with them."""
        slots = self._shrunk.case.call.slots
        doubled = self._recipe({name: 2 * self._sizes[name] for name in names})
        grown = self._experiments.runner.specify(doubled)
        for name, slot in (grown.slots if grown else {}).items():
            pairs = zip(slot.shape, slots[name].shape, strict=False)
            changes = [new != old for new, old in pairs if max(new, old) > 1 or new != old]
            if changes.count(True) == len(names) and all(changes[:-1]):
                is_rows = not changes[-1] or slot.shape[-1] == slots[name].shape[-1]
                return f"the number of {'rows' if is_rows else 'elements'} of `{name}`"
        return " * ".join(sorted(names))

    def _beside_others(self, rule: SizeRule) -> Condition:
        """Return the rule, with the length of another extent if it holds only beside that."""
        for other in self._others:
            if self._moves_with(other, rule):
                clause = f"{self._name} {rule.words} while {other} is {self._sizes[other]}"
                return Condition(clause, [self._name, other])
        return Condition(f"{self._name} {rule.words}", [self._name])

    def _moves_with(self, other: str, rule: SizeRule) -> bool:
        """Return whether the number in a rule no longer applies once another extent is longer."""
        if own := rule.period or rule.only_right:
            longer = self._sizes[other] + self._extents.step(other)
        elif 0 < rule.threshold < _LARGE:
            own = rule.threshold + self._step
            longer = 4 * own
        else:
            return False
        return self._fails_at({self._name: own, other: longer}) is (not rule.holds(own))

    def _large(self, is_gradual: bool) -> Condition | None:
        """Return that the extent must be large, if longer ones fail too and a shorter is right."""
        own, name = self._own, self._name
        if own < _LARGE or (not is_gradual and False in map(self._fails, (2 * own, 4 * own + 1))):
            return None
        powers = [extent for extent in _shorter(own, self._step)[1:] if extent >= _LARGE // 2]
        for right in powers[:_MOST_HALVINGS]:
            if self._is_always(False, right):
                return Condition(
                    f"{name} is large", [name], f"It does not show with {name} at {right}."
                )
        return None


def _around(extent: int, step: int) -> list[int]:
    """Return the extents which show that a rule holds for this one alone."""
    longer = [extent + step, extent + 2 * step, extent + 3 * step, 2 * extent + 4]
    return [*longer, max(extent - step, min(extent, 1))]


def _by_remainder(size: int, step: int) -> Iterator[SizeRule]:
    """Yield the two rules that ask whether an extent is a multiple of `size`."""
    tests = [size, size + step, size + size // 2, 2 * size, 3 * size - step, 3 * size]
    words = f"not a multiple of {size}", f"a multiple of {size}"
    if size == 2:
        tests, words = [4, 5, 6, 7, 16, 17], ("odd", "even")
    yield SizeRule(f"is {words[0]}", lambda n: n % size > 0, tests, period=size)
    yield SizeRule(f"is {words[1]}", lambda n: n % size == 0, tests, period=size)


def _shorter(extent: int, step: int) -> list[int]:
    """Return the next shorter extent, and then the powers of two below it."""
    powers = (2**exponent for exponent in reversed(range(extent.bit_length())))
    return [extent - step, *(power for power in powers if power < extent and power % step == 0)]
