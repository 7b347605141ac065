"""Whether two random functions have one distribution, from their outputs under many seeds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from conformance.dtypes import widen
from conformance.execution.dispatch import Interceptor, tensors_in
from conformance.execution.function import Function, require_outputs
from conformance.execution.observation import same_values
from conformance.oracles.differences import flat
from conformance.oracles.samples import as_wide_float
from conformance.trees import Tensors

SEEDS = 96
_FIRST_SEEDS = 16  # after which two functions that have not varied count as deterministic
_MOST_ENTRIES = 1024
# Each test errs with a chance of 1e-10 at most, and a check makes about 1e5 of them.
_LOG_ODDS = math.log(2 / 1e-10)


class Difference(NamedTuple):
    name: str
    position: int | None  # in the flat real vector; None if only all entries together show it
    means: tuple[float, float]  # there, of the two functions


class Draws:
    """Some entries of each output of two functions, a row for each seed."""

    def __init__(
        self, functions: tuple[Function, Function], inputs: Tensors, like: Tensors
    ) -> None:
        self._functions, self._inputs, self._like = functions, inputs, like
        self._places = {k: _places(len(flat(v))).to(v.device) for k, v in like.items() if v.numel()}
        self._rows: dict[str, list[torch.Tensor]] = {name: [] for name in self._places}
        self._count = 0

    def are_constant(self, names: Sequence[str]) -> bool:
        """Return whether the seed changes none of these outputs, in either function."""
        samples = self._samples(_FIRST_SEEDS)
        return all((samples[name] == samples[name][:, :1]).all() for name in names)

    def difference(self, allowed: dict[str, float]) -> Difference | None:
        """Values that are within `allowed` of one another count as equal."""
        for name, samples in self._samples(SEEDS).items():
            ours, theirs = samples
            excess = _excess(ours, theirs, allowed[name])
            if excess.max() > 1:
                worst = int(excess.argmax())
                means = ours[:, worst].mean().item(), theirs[:, worst].mean().item()
                return Difference(name, int(self._places[name][worst]), means)
            if _excess(*_summaries(samples, allowed[name])).max() > 1:
                return Difference(
                    name, None, (ours.abs().mean().item(), theirs.abs().mean().item())
                )
        return None

    def _samples(self, count: int) -> Tensors:
        """By function, seed and entry."""
        while self._count < count:
            seed = (self._functions[0].seed + self._count) % 2**32 if self._count else None
            self._count += 1
            outputs = [each.vjp(each.copies(self._inputs), (), seed)[0] for each in self._functions]
            for each in outputs:
                require_outputs(each, self._like)
            for name, places in self._places.items():
                rows = [flat(as_wide_float(each[name].detach()))[places] for each in outputs]
                self._rows[name].append(torch.stack(rows).nan_to_num(1e100, 1e100, -1e100))
        return {name: torch.stack(rows, 1) for name, rows in self._rows.items()}


def draw_differently(functions: Sequence[Function], inputs: Tensors) -> bool:
    """Return whether their random primitives give other numbers, as they may in another dtype."""
    watchers = [_Drawn() for _ in functions]
    for function, watcher in zip(functions, watchers, strict=True):
        with watcher.active():
            function.outputs(inputs)
    first, second = (each.numbers for each in watchers)
    return len(first) != len(second) or not all(map(same_values, first, second))


class _Drawn(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: list[torch.Tensor] = []

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(primitive, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in primitive.tags:
            self.numbers += [widen(each).clone() for each in tensors_in(result)]
        return result


def _places(size: int) -> torch.Tensor:
    """Both ends, where faults gather, and an even spread between them."""
    if size <= _MOST_ENTRIES:
        return torch.arange(size, device="cpu")
    ends = torch.arange(_MOST_ENTRIES // 4, device="cpu")
    spread = torch.randint(
        size, [_MOST_ENTRIES // 2], generator=torch.Generator().manual_seed(0), device="cpu"
    )
    return torch.cat([ends, spread, size - 1 - ends])


def _excess(ours: torch.Tensor, theirs: torch.Tensor, allowed: float) -> torch.Tensor:
    """For each column, the larger of two test statistics over its bound."""
    count = len(ours)
    # Kolmogorov and Smirnov's: the largest gap between the two distribution functions.
    first, second = (each.T.sort().values.contiguous() for each in (ours, theirs))
    ranks = torch.arange(1, count + 1, device=ours.device)
    gaps = [
        (ranks - torch.searchsorted(other, own + allowed, right=True)).amax(1)
        for own, other in ((first, second), (second, first))
    ]
    unpaired = torch.maximum(*gaps) / math.sqrt(count * _LOG_ODDS)
    # The sign test, which sees the smallest bias where both draw the same mask.
    signs = (ours - theirs).sign() * ((ours - theirs).abs() > allowed)
    paired = signs.sum(0).abs() / (2 * _LOG_ODDS * signs.abs().sum(0).clamp_min(1)).sqrt()
    return torch.maximum(unpaired, paired)


def _summaries(samples: torch.Tensor, allowed: float) -> tuple[torch.Tensor, torch.Tensor, float]:
    """For each seed, how its entries lean, scatter and move together. Seeds are independent."""
    mean, deviation = samples.mean((0, 1)), samples.std((0, 1))
    varies = deviation > 16 * allowed
    scores = ((samples - mean) / deviation).where(varies, 0)
    leaning = scores * mean.sign()
    both = torch.stack([leaning.mean(2), scores.square().mean(2), leaning.mean(2).square()], 2)
    blur = 4 * (allowed / deviation).where(varies, 0).mean().item()
    return both[0], both[1], blur + 1e-9
