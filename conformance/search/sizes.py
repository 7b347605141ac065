"""At which sizes a failure shows: the simplest rule that further sizes bear out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import eq, gt, lt, ne
from typing import NamedTuple

from conformance.findings.counterexample import Counterexample
from conformance.generator.recipe import Recipe
from conformance.search.experiments import Experiments, sizes_of
from conformance.search.extents import Extents

_BLOCKS = (4, 8, 16, 32, 64, 128)
_DEGENERATE = 2  # up to this extent, many a wrong formula happens to be right
_LARGE = 16
_RELATIONS = {"differs from": ne, "equals": eq, "is greater than": gt, "is less than": lt}


class SizeRule(NamedTuple):
    words: str  # that follow the name of the extent
    holds: Callable[[int], bool]
    tests: Sequence[int]  # the extents that would refute it, if it were wrong
    threshold: int = 0


class Described(NamedTuple):
    clause: str = ""  # that follows "when"
    axes: Sequence[str] = ()  # the extents that it speaks of
    remark: str = ""


class Sweep:
    """One extent of a failing case varies. Each length gets values of its own."""

    def __init__(
        self,
        experiments: Experiments,
        extents: Extents,
        found: Counterexample,
        name: str,
        fixed: Mapping[str, int] | None = None,  # extents that differ from the case's
    ) -> None:
        self._experiments, self._extents, self._found = experiments, extents, found
        self._name, self._sizes = name, sizes_of(found, extents) | dict(fixed or {})
        self._fixed, self._own = dict(fixed or {}), self._sizes[name]
        self._step = extents.rules[name].step if name in extents.rules else 1
        self._seen: dict[int, bool] = {} if fixed else {self._own: True}
        partners = extents.resized(name, self._own)
        self._others = [each for each in self._sizes if each not in partners]

    def describe(self, plain: int) -> Described | None:
        """`plain` is the extent in the plain case."""
        own, failure = self._own, self._found.failure
        leads = (plain, 64, own + 1, min(own, 3), *(self._sizes[each] for each in self._others))
        if all(self._fails(each) is not False for each in leads):
            return None
        is_gradual = failure.check == "precision"  # rounding errors grow with no edge
        if not is_gradual and self._experiments.recurs(failure, self._recipe({})):
            if relation := next(self._relations(), None):
                return relation
            if rule := self._rule(least=min(plain, _DEGENERATE + 1)):
                product = self._product(rule.threshold) if rule.threshold else None
                return product or self._beside_others(rule)
        return self._large(is_gradual)

    def listing(self) -> str:
        """What was seen, where no rule fits it. Nothing if no size was right."""
        wrong, right = (
            ", ".join(str(n) for n in sorted(self._seen) if self._seen[n] is each)
            for each in (True, False)
        )
        seen = f"it was wrong at {wrong} and right at {right}"
        return f"Of the sizes tried for {self._name}, {seen}." if right else ""

    def _recipe(self, sizes: Mapping[str, int]) -> Recipe:
        recipe = self._found.evaluation.case.recipe
        for name, extent in {**self._fixed, **sizes}.items():
            recipe = recipe.choosing(self._extents.resized(name, extent))
        return recipe

    def _fails_at(self, sizes: Mapping[str, int], seed: int = 0) -> bool | None:
        """None if the domain or the kernel does not take exactly these."""
        recipe = self._recipe(sizes).reseeded(4 * sum(sizes.values()) + seed)
        call = self._experiments.runner.specify(recipe)
        if call is None or any(call.draw.taken.get(k) != v for k, v in sizes.items()):
            return None
        return self._experiments.fails(self._found.failure, recipe)

    def _fails(self, extent: int) -> bool | None:
        extent = math.ceil(extent / self._step) * self._step
        if extent not in self._seen and extent > 0:
            if (fails := self._fails_at({self._name: extent})) is not None:
                self._seen[extent] = fails
        return self._seen.get(extent)

    def _is_always(self, fails: bool, extent: int) -> bool:
        """On several seeds, since bisection would otherwise end where luck has led it."""
        return all(self._fails_at({self._name: extent}, seed) is fails for seed in range(3))

    def _relations(self) -> Iterator[Described]:
        points = [(theirs + offset, theirs) for theirs in (3, 6) for offset in (0, 1, -1)]
        for other in self._others if self._own < _LARGE else ():
            for words, holds in _RELATIONS.items():
                if holds(self._own, self._sizes[other]) and all(
                    self._fails_at({self._name: ours, other: theirs}) is holds(ours, theirs)
                    for ours, theirs in points
                ):
                    yield Described(f"{self._name} {words} {other}", [self._name, other])

    def _rule(self, least: int) -> SizeRule | None:
        def fits(rule: SizeRule) -> bool:
            # A failure counts at any size, but a pass at a degenerate one shows little.
            counted = ((n, v) for n, v in self._seen.items() if v or n >= least)
            return all(rule.holds(extent) == fails for extent, fails in counted)

        for rule in self._rules(least):
            if fits(rule) and all(self._fails(n) is not None and fits(rule) for n in rule.tests):
                return rule
        return None

    def _rules(self, least: int) -> Iterator[SizeRule]:
        own, step = self._own, self._step
        around = [
            own + step,
            own + 2 * step,
            own + 3 * step,
            2 * own + 4,
            max(own - step, own and 1),
        ]
        yield SizeRule(f"is {own}", lambda n: n == own, around)
        for size in (each for each in (2, *_BLOCKS) if each > step):
            yield from _by_remainder(size, step)
        below = next((n for n in _below(own, step) if self._fails(n) is False), 0)
        if below >= least and (edge := self._edge(below, own)):
            tests = edge + 2 * step, edge + edge // 2, 2 * edge, 2 * edge + step
            words = f"is greater than {edge}"
            is_inclusive = (edge + 1).bit_count() == 1 and edge > _LARGE
            shown = f"is at least {edge + 1}" if is_inclusive else words
            yield SizeRule(shown, lambda n: n > edge, tests, edge)
            words = f"{words} and not a multiple of {edge}"
            yield SizeRule(words, lambda n: n > edge and n % edge > 0, (*tests, 3 * edge), edge)
        above = next((n for n in _BLOCKS if n > own and self._fails(n) is False), 0)
        if above and (first := self._edge(above, own)):
            yield SizeRule(
                f"is less than {first}", lambda n: n < first, (first + step, 2 * first + step)
            )

    def _edge(self, right: int, wrong: int) -> int | None:
        """The right extent that lies next to a wrong one, between these two."""
        step = self._step if wrong > right else -self._step
        wrong = right + math.ceil((wrong - right) / step) * step  # the example's may lie between
        middle = right + step  # most faults of size begin just past a block
        while abs(wrong - right) > self._step:
            if (fails := self._fails(middle)) is None:
                return None
            right, wrong = (right, middle) if fails else (middle, wrong)
            middle = right + (wrong - right) // step // 2 * step
        return right if self._is_always(False, right) and self._is_always(True, wrong) else None

    def _product(self, threshold: int) -> Described | None:
        """Whether it is the number of rows or of elements that passes a threshold."""
        half, name = threshold // 2, self._name
        factors = [
            other
            for other in self._others
            if self._fails_at({name: half + self._step, other: 2 * self._sizes[other]})
            if self._fails_at({name: half, other: 2 * self._sizes[other]}) is False
        ]
        if not factors:
            return None
        total = math.prod(self._sizes[each] for each in (name, *factors))
        fixed = {**dict.fromkeys(factors, 1), name: total}
        alone = Sweep(self._experiments, self._extents, self._found, name, fixed)
        if not alone._fails(total) or (rule := alone._rule(_DEGENERATE + 1)) is None:
            return None
        return Described(f"{self._quantity([name, *factors])} {rule.words}", [name, *factors])

    def _beside_others(self, rule: SizeRule) -> Described:
        """A threshold that moves with another extent holds only for that one's present length."""
        name, wrong = self._name, rule.threshold + self._step
        others = self._others if 0 < rule.threshold < _LARGE else []
        moving = [k for k in others if self._fails_at({name: wrong, k: 4 * wrong}) is False]
        held = "".join(f" while {each} is {self._sizes[each]}" for each in moving[:1])
        return Described(f"{name} {rule.words}{held}", [name, *moving[:1]])

    def _quantity(self, names: Sequence[str]) -> str:
        """What these extents multiply to, told by which axes of a tensor grow with them."""
        case = self._found.evaluation.case
        grown = self._experiments.runner.specify(
            self._recipe({k: 2 * self._sizes[k] for k in names})
        )
        for name, slot in grown.slots.items() if grown else ():
            pairs = zip(slot.shape, case.call.slots[name].shape, strict=False)
            changes = [new != old for new, old in pairs if max(new, old) > 1 or new != old]
            if sum(changes) == len(names) and all(changes):
                has_width = slot.shape[-1] == case.call.slots[name].shape[-1]
                return f"the number of {'rows' if has_width else 'elements'} of `{name}`"
            if sum(changes) == len(names) and all(changes[:-1]):
                return f"the number of rows of `{name}`"
        return " * ".join(sorted(names))

    def _large(self, is_gradual: bool) -> Described | None:
        own, name = self._own, self._name
        if own < _LARGE or (not is_gradual and False in map(self._fails, (2 * own, 4 * own + 1))):
            return None
        shorter = [n for n in _below(own, self._step)[1:] if n >= _LARGE // 2][:6]
        if (right := next((n for n in shorter if self._is_always(False, n)), None)) is None:
            return None
        return Described(f"{name} is large", [name], f"With {name} at {right} it is right.")


def _by_remainder(size: int, step: int) -> Iterator[SizeRule]:
    tests = [size, size + step, size + size // 2, 2 * size, 3 * size - step]
    words = f"not a multiple of {size}", f"a multiple of {size}"
    if size == 2:
        tests, words = [4, 5, 6, 7, 16, 17], ("odd", "even")
    yield SizeRule(f"is {words[0]}", lambda n: n % size > 0, tests)
    yield SizeRule(f"is {words[1]}", lambda n: n % size == 0, tests)


def _below(extent: int, step: int) -> list[int]:
    """The next shorter one, and then the powers of two."""
    powers = (2**n for n in reversed(range(extent.bit_length())))
    return [extent - step, *(each for each in powers if each < extent and each % step == 0)]
