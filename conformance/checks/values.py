"""One function at one point, with its oracles: is this answer right?"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from conformance.checks.defects import Mismatch
from conformance.dtypes import is_inexact, widen
from conformance.execution.program import Answer
from conformance.oracles.allowance import Allowance, as_wide_float
from conformance.oracles.comparison import CONFIRMING_SAMPLES, Comparison, compare
from conformance.oracles.differences import flat
from conformance.oracles.kinks import Neighbourhood, Unsupported
from conformance.oracles.leeway import Leeway
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.sources import Autograd, Oracle
from conformance.trees import Tensors


@dataclass
class Judgement:
    mismatches: list[Mismatch] = field(default_factory=list)
    is_judged: bool = False  # an all-zero answer would not have passed
    is_excused: bool = False  # it differs, but at a kink, a jump or a pole
    share: float = 0.0
    resolution: float | None = None

    def count(self, comparison: Comparison) -> None:
        self.is_judged |= comparison.is_informative
        self.share = max(self.share, comparison.share)
        if comparison.resolution:
            self.resolution = max(self.resolution or 0, comparison.resolution)


@dataclass
class Problem:
    oracle: Oracle
    oracle_name: str
    model: Autograd  # whose rounding sets the allowance
    arithmetic: Arithmetic
    inputs: Tensors
    cotangents: Tensors
    wrt: Sequence[str]
    oracle_roundoff: float  # as measured, which may be coarser than the oracle's dtype
    samples: int = CONFIRMING_SAMPLES

    @cached_property
    def truth(self) -> Answer:
        return self.oracle.answer(self.inputs, self.cotangents, self.wrt)

    @cached_property
    def true_gradients(self) -> Tensors:
        return self.filled(self.truth)

    def filled(self, answer: Answer) -> Tensors:
        """The gradients, with zeros for the missing ones."""
        return {
            name: torch.zeros_like(self.inputs[name]) if found is None else found
            for name, found in answer.gradients.items()
        }

    @cached_property
    def allowance(self) -> Allowance:
        centre = self.truth if self.oracle is self.model else None
        return Allowance(
            self.model, self.arithmetic, self.inputs, self.cotangents, self.wrt, centre
        )

    @cached_property
    def neighbourhood(self) -> Neighbourhood:
        return Neighbourhood(
            self.oracle, self.inputs, self.cotangents, self.wrt, self.oracle_roundoff
        )

    def at_roundoff(self, least: float) -> "Problem":
        return replace(self, arithmetic=replace(self.arithmetic, least_roundoff=least))

    @cached_property
    def leeway(self) -> Leeway:
        point = self.inputs, self.truth.outputs, self.cotangents, self.wrt
        return Leeway(self.oracle, self.oracle_roundoff, self.arithmetic, *point)

    def compare(
        self,
        part: str,
        name: str,
        got: torch.Tensor,
        truth: torch.Tensor | None = None,
        measure: bool = False,
    ) -> Comparison:
        """Against the oracle, or against another `truth` within the same allowance."""
        if truth is None:
            truth = self.truth.outputs[name] if part == "output" else self.true_gradients[name]
        judge = partial(
            compare, got, truth, (part, name), self.allowance, samples=self.samples, measure=measure
        )
        found = judge(blind=self.leeway.blind_spots(part, name))
        if found.is_wrong and (wider := self.leeway.in_a_tail(part, name)):
            return judge(blind=wider)
        return found

    def judge_outputs(self, outputs: Tensors, exact_at_jumps: bool = False) -> Judgement:
        judgement = Judgement()
        for name, got in outputs.items():
            comparison = self.compare("output", name, got)
            if not comparison.is_wrong:
                judgement.count(comparison)
                continue
            assert comparison.shares is not None
            if comparison.bias is None and not (exact_at_jumps and is_inexact(got.dtype)):
                comparison.shares.masked_fill_(self.neighbourhood.jumps(name).to(got.device), 0)
                if comparison.shares.max() <= 1:
                    judgement.is_excused = True
                    continue
            judgement.mismatches.append(self.mismatch("output", name, got, comparison))
        return judgement

    def judge_gradients(
        self, answer: Answer, names: Sequence[str], measure: bool = False
    ) -> Judgement:
        judgement, filled = Judgement(), self.filled(answer)
        excused: dict[str, Comparison] = {}
        for name in names:
            comparison = self.compare("gradient", name, filled[name], measure=measure)
            if not comparison.is_wrong:
                judgement.count(comparison)
                continue
            mismatch = self.mismatch("gradient", name, answer.gradients[name], comparison)
            if comparison.bias is None:
                assert comparison.shares is not None and comparison.allowed is not None
                truth = self.true_gradients[name]
                found = self.neighbourhood.unsupported(
                    name,
                    flat(widen(filled[name])),
                    per_real(comparison.shares > 1, truth),
                    per_real(comparison.allowed, truth),
                    flat(widen(truth)),
                )
                if found is None:
                    excused[name] = comparison
                    continue
                if found.high - found.low > abs(mismatch.allowed) + 1e-6 * abs(found.high):
                    mismatch = self._at_kink(mismatch, found)
            elif self._leans_at_kink(name, comparison):
                excused[name] = comparison
                continue
            judgement.mismatches.append(mismatch)
        if excused and not judgement.mismatches:
            judgement.is_excused = True
            allowed = {name: each.allowed for name, each in excused.items()}
            judgement.mismatches += self.unshared(filled, names, allowed)  # type: ignore[arg-type]
        return judgement

    def _leans_at_kink(self, name: str, comparison: Comparison) -> bool:
        """Whether the true gradient itself moves by the bias, a hair's breadth away."""
        neighbour = self.neighbourhood.one_neighbour
        if neighbour is None:
            return True
        truth = as_wide_float(self.true_gradients[name])
        moves = (as_wide_float(self.filled(neighbour)[name]) - truth).norm() / truth.norm()
        return not moves < max(abs(comparison.bias or 0) / 4, 1e3 * self.oracle_roundoff**0.5)

    def mismatch(
        self,
        part: str,
        name: str,
        got: torch.Tensor | None,
        comparison: Comparison,
        truth: torch.Tensor | None = None,
    ) -> Mismatch:
        assert comparison.shares is not None and comparison.allowed is not None
        if truth is None:
            truth = self.truth.outputs[name] if part == "output" else self.true_gradients[name]
        index = index_of(int(comparison.shares.argmax()), truth.shape)
        return Mismatch(
            part,
            name,
            got,
            index,
            {self.oracle_name: truth[index].item()},
            comparison.allowed[index].item(),
            truth,
            comparison.shares,
            comparison.bias,
            comparison.resolution or 0.0,
        )

    def _at_kink(self, mismatch: Mismatch, found: Unsupported) -> Mismatch:
        assert mismatch.truth is not None
        index = self.entry(mismatch.name, found.position)
        expected = {self.oracle_name: mismatch.truth[index].item()}
        sides = (found.low, found.high)
        return replace(mismatch, index=index, expected=expected, sides=sides)

    def entry(self, name: str, position: int) -> tuple[int, ...]:
        tensor = self.inputs[name]
        return index_of(position // 2 if tensor.is_complex() else position, tensor.shape)

    def pointed(self, name: str, got: torch.Tensor | None, found: Unsupported) -> Mismatch:
        index = self.entry(name, found.position)
        middle, slack = (found.low + found.high) / 2, (found.high - found.low) / 2
        expected = self.with_part(name, got, found.position, middle)
        return Mismatch(
            "gradient",
            name,
            got,
            index,
            {"either side": expected},
            slack + 64 * self.arithmetic.roundoff * abs(middle),
            sides=(found.low, found.high),
            is_shared=found.is_shared,
        )

    def with_part(
        self, name: str, got: torch.Tensor | None, position: int, value: float
    ) -> complex:
        """An entry of `got`, with the real or imaginary part that was examined replaced."""
        if not self.inputs[name].is_complex():
            return value
        entry = 0j if got is None else complex(got[self.entry(name, position)].item())
        return complex(entry.real, value) if position % 2 else complex(value, entry.imag)

    def unshared(self, got: Tensors, names: Sequence[str], allowed: Tensors) -> list[Mismatch]:
        vectors = {name: flat(widen(got[name])) for name in names if got[name].numel()}
        slack = {
            name: per_real(allowed[name], got[name])
            if name in allowed
            else 64 * self.arithmetic.roundoff * vector.abs()
            for name, vector in vectors.items()
        }
        found = self.neighbourhood.unshared(vectors, slack)
        return [self.pointed(found[0], got[found[0]], found[1])] if found else []


def index_of(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    index = []
    for extent in reversed(shape):
        position, coordinate = divmod(position, extent)
        index.append(coordinate)
    return tuple(reversed(index))


def per_real(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """One value an entry, as one for each real number of a tensor such as `like`."""
    return values.flatten().repeat_interleave(2) if like.is_complex() else values.flatten()
