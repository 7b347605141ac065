"""Whether two random functions have one distribution, from their outputs under many seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from conformance.dtypes import widen
from conformance.execution.function import Function, require_outputs, same_values
from conformance.oracles.allowance import as_wide_float
from conformance.oracles.choices import ChoiceRecorder, Chosen
from conformance.oracles.differences import flat
from conformance.trees import Tensors

SEEDS = 96
_FIRST_SEEDS = 16  # after which two functions that have not varied count as deterministic
_MOST_ENTRIES = 1024  # of each output
# Each test errs with a chance of 1e-10 at most, and a check makes about 1e5 of them.
_LOG_ODDS = math.log(2 / 1e-10)
_NOT_FINITE = 1e100  # stands for a NaN or an infinity, so that these can be sorted and compared
_VARYING = 16  # allowances: an entry with a smaller deviation may only be rounded
_SUMMARY_ALLOWANCES, _SUMMARY_ROUNDING = 4, 1e-9


class Difference(NamedTuple):
    """An output whose two distributions differ."""

    name: str
    position: int | None  # in the flat real vector; None if only all entries together show it
    means: tuple[float, float]  # there, of the two functions


class Draws:
    """The values that two functions give, under many seeds, for some entries of each output."""

    def __init__(
        self, functions: tuple[Function, Function], inputs: Tensors, like: Tensors
    ) -> None:
        self._functions, self._inputs, self._like = functions, inputs, like
        self._places = {
            name: _places(len(flat(output))).to(output.device)
            for name, output in like.items()
            if output.numel()
        }
        self._rows: dict[str, list[torch.Tensor]] = {name: [] for name in self._places}
        self._count = 0

    def are_constant(self, names: Sequence[str]) -> bool:
        """Return whether the seed changes none of these outputs, in either function."""
        samples = self._samples(_FIRST_SEEDS)
        return all((samples[name] == samples[name][:, :1]).all() for name in names)

    def difference(self, allowed: dict[str, float]) -> Difference | None:
        """Return the first output that differs. Values within `allowed` count as equal."""
        for name, samples in self._samples(SEEDS).items():
            ours, theirs = samples
            excess = _excess(ours, theirs, allowed[name])
            if excess.max() > 1:
                worst = int(excess.argmax())
                means = ours[:, worst].mean().item(), theirs[:, worst].mean().item()
                return Difference(name, int(self._places[name][worst]), means)
            if _excess(*_summaries(samples, allowed[name])).max() > 1:
                sizes = ours.abs().mean().item(), theirs.abs().mean().item()
                return Difference(name, None, sizes)
        return None

    def _samples(self, count: int) -> Tensors:
        """Return each output's values under so many seeds, by function, seed and entry."""
        while self._count < count:
            seed = (self._functions[0].seed + self._count) % 2**32 if self._count else None
            self._count += 1
            both = []
            for function in self._functions:
                outputs, _ = function.vjp(function.copies(self._inputs), (), seed)
                require_outputs(outputs, self._like)
                both.append(outputs)
            for name, places in self._places.items():
                rows = [flat(as_wide_float(outputs[name].detach()))[places] for outputs in both]
                finite = torch.stack(rows).nan_to_num(_NOT_FINITE, _NOT_FINITE, -_NOT_FINITE)
                self._rows[name].append(finite)
        return {name: torch.stack(rows, 1) for name, rows in self._rows.items()}


def draw_differently(functions: Sequence[Function], inputs: Tensors) -> bool:
    """Return whether their random primitives give other numbers, as they may in another dtype."""
    recorders = [ChoiceRecorder(Chosen.DRAWN) for _ in functions]
    for function, recorder in zip(functions, recorders, strict=True):
        with recorder.active():
            function.outputs(inputs)
    first, second = (list(map(widen, recorder.tape[Chosen.DRAWN])) for recorder in recorders)
    return len(first) != len(second) or not all(map(same_values, first, second))


def _places(size: int) -> torch.Tensor:
    """Return the positions to watch: both ends, where faults gather, and others at random."""
    if size <= _MOST_ENTRIES:
        return torch.arange(size, device="cpu")
    ends = torch.arange(_MOST_ENTRIES // 4, device="cpu")
    generator = torch.Generator().manual_seed(0)
    spread = torch.randint(size, [_MOST_ENTRIES // 2], generator=generator, device="cpu")
    return torch.cat([ends, spread, size - 1 - ends])


def _excess(ours: torch.Tensor, theirs: torch.Tensor, allowed: float) -> torch.Tensor:
    """Return, for each column, the larger of two test statistics, as a share of its bound."""
    count = len(ours)
    # Kolmogorov and Smirnov's: the largest gap between the two distribution functions.
    first, second = (values.T.sort().values.contiguous() for values in (ours, theirs))
    ranks = torch.arange(1, count + 1, device=ours.device)
    gaps = [
        (ranks - torch.searchsorted(other, own + allowed, right=True)).amax(1)
        for own, other in ((first, second), (second, first))
    ]
    unpaired = torch.maximum(*gaps) / math.sqrt(count * _LOG_ODDS)
    # The sign test, which sees the smallest bias where both draw the same mask.
    signs = (ours - theirs).sign().where((ours - theirs).abs() > allowed, 0)
    paired = signs.sum(0).abs() / (2 * _LOG_ODDS * signs.abs().sum(0).clamp_min(1)).sqrt()
    return torch.maximum(unpaired, paired)


def _summaries(samples: torch.Tensor, allowed: float) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Return three summaries of each seed's entries for each function, and their allowance.

    They show a bias, another variance and another correlation that are too slight for one entry.
    """
    mean, deviation = samples.mean((0, 1)), samples.std((0, 1))
    varies = deviation > _VARYING * allowed
    scores = ((samples - mean) / deviation).where(varies, 0)
    bias = (scores * mean.sign()).mean(2)
    ours, theirs = torch.stack([bias, scores.square().mean(2), bias.square()], 2)
    score_allowance = (allowed / deviation).where(varies, 0).mean().item()
    return ours, theirs, _SUMMARY_ALLOWANCES * score_allowance + _SUMMARY_ROUNDING
