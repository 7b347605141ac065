"""One function at one point, with its oracle and its tolerance: is this answer right?"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from conformance.dtypes import is_inexact, widen
from conformance.execution.function import Answer, Function
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.allowance import Allowance
from conformance.oracles.comparison import CONFIRMING_SAMPLES, Comparison, compare
from conformance.oracles.differences import flat, per_real, unflat
from conformance.oracles.kinks import Neighbourhood
from conformance.oracles.mismatch import Key, Mismatch, Part, Slope, index_of, unexplained
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.samples import RoundingSamples, as_wide_float
from conformance.oracles.sources import Oracle, Point
from conformance.trees import Tensors


@dataclass
class Assessment:
    """Of several outputs, or of several gradients."""

    right: dict[str, Comparison] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)

    @property
    def wrong(self) -> list[Mismatch]:
        return unexplained(self.mismatches)

    @property
    def is_singular(self) -> bool:
        return any(each.singularity for each in self.mismatches)


@dataclass(frozen=True)
class Problem:
    oracle: Oracle
    oracle_name: str
    model: Function  # whose rounding sets the tolerance
    arithmetic: Arithmetic
    point: Point
    oracle_roundoff: float  # as measured, which may be coarser than the oracle's dtype
    samples: int = CONFIRMING_SAMPLES

    @cached_property
    def truth(self) -> Answer:
        return self.oracle.answer(*self.point)

    @cached_property
    def true_gradients(self) -> Tensors:
        return self.filled(self.truth)

    @cached_property
    def allowance(self) -> Allowance:
        centre = self.truth if self.oracle is self.model else None
        samples = RoundingSamples(self.model, self.arithmetic, self.point, centre)
        return Allowance(samples, self.oracle, self.oracle_roundoff, self.truth.outputs)

    @cached_property
    def neighbourhood(self) -> Neighbourhood:
        return Neighbourhood(self.oracle, self.point, self.oracle_roundoff)

    @property
    def is_own(self) -> bool:
        """Whether the oracle is the kernel itself."""
        return not self.arithmetic.trusted

    def at_roundoff(self, least: float) -> "Problem":
        return replace(self, arithmetic=replace(self.arithmetic, least_roundoff=least))

    def filled(self, answer: Answer) -> Tensors:
        """The gradients, with zeros for the missing ones."""
        return {
            name: torch.zeros_like(self.point.inputs[name]) if found is None else found
            for name, found in answer.gradients.items()
        }

    def compare(
        self, key: Key, got: torch.Tensor, truth: torch.Tensor, measure: bool = False
    ) -> Comparison:
        allowance = self.allowance
        found = compare(got, truth, key, allowance, allowance.unsampled(key), self.samples, measure)
        if found.is_wrong and (wider := allowance.in_a_tail(key)):
            found = compare(got, truth, key, allowance, wider, self.samples, measure)
            found.needs = Fact.IN_A_TAIL
        return found

    def assess_outputs(
        self, outputs: Tensors, exact_at_jumps: bool = False, measure: bool = False
    ) -> Assessment:
        assessment = Assessment()
        for name, got in outputs.items():
            key, truth = (Part.OUTPUT, name), self.truth.outputs[name]
            comparison = self.compare(key, got, truth, measure)
            if not comparison.is_wrong:
                assessment.right[name] = comparison
                continue
            mismatch = self.mismatch(key, got, truth, comparison)
            if comparison.bias is None and not (exact_at_jumps and is_inexact(got.dtype)):
                assert comparison.shares is not None
                jumps = self.neighbourhood.jumps(name).to(got.device)
                rest = replace(comparison, shares=comparison.shares.masked_fill(jumps, 0))
                is_jump = rest.shares is not None and rest.shares.max() <= 1
                mismatch = (
                    replace(mismatch, singularity=Fact.JUMP)
                    if is_jump
                    else self.mismatch(key, got, truth, rest)
                )
            assessment.mismatches.append(mismatch)
        return assessment

    def assess_gradients(
        self, answer: Answer, names: Sequence[str], measure: bool = False
    ) -> Assessment:
        assessment, filled, allowed = Assessment(), self.filled(answer), {}
        for name in names:
            key, truth = (Part.GRADIENT, name), self.true_gradients[name]
            comparison = self.compare(key, filled[name], truth, measure)
            if not comparison.is_wrong:
                assessment.right[name] = comparison
                continue
            assert comparison.allowed is not None
            allowed[name] = per_real(comparison.allowed, truth)
            mismatch = self.mismatch(key, answer.gradients[name], truth, comparison)
            assessment.mismatches.append(self._at_kinks(mismatch, filled[name], allowed[name]))
        if assessment.mismatches and not assessment.wrong:
            assessment.mismatches += self.unshared(filled, names, allowed)
        return assessment

    def _at_kinks(self, mismatch: Mismatch, got: torch.Tensor, allowed: torch.Tensor) -> Mismatch:
        """The same, as the gradients around the point see it."""
        name, truth = mismatch.name, mismatch.truth
        assert truth is not None and mismatch.shares is not None
        if mismatch.bias is not None:
            is_kink = allowance_terms.BIAS_AT_A_KINK and self._leans_at_kinks(
                name, got, mismatch.bias
            )
            return replace(mismatch, singularity=Fact.KINK) if is_kink else mismatch
        wrong = per_real(mismatch.shares > 1, truth)
        slope = self.neighbourhood.unsupported(
            name, flat(widen(got)), wrong, allowed, flat(widen(truth))
        )
        if slope.singularity:
            return replace(mismatch, singularity=slope.singularity)
        assert slope.sides
        low, high = slope.sides
        if not high - low > abs(mismatch.allowed) + 1e-6 * abs(high):
            return mismatch
        index = self._index(slope)
        expected = {self.oracle_name: truth[index].item()}
        return replace(mismatch, index=index, expected=expected, sides=slope.sides)

    def _leans_at_kinks(self, name: str, got: torch.Tensor, bias: float) -> bool:
        """Return whether a bias lies in the entries that change at the neighbouring points."""
        truth = as_wide_float(self.true_gradients[name])
        least = max(abs(bias) / 4, 1e3 * self.oracle_roundoff**0.5)
        nearby = self.neighbourhood.gradients(name, pairs=2)
        moves = unflat((nearby - flat(truth)).abs().amax(0), truth).abs()
        if moves.norm() < least * truth.norm():
            return False
        rest = as_wide_float(got).to(truth).where(moves < least * truth.abs(), truth)
        return not self.compare((Part.GRADIENT, name), rest, truth).is_wrong

    def unshared(self, got: Tensors, names: Sequence[str], allowed: Tensors) -> list[Mismatch]:
        """Tied entries whose shares do not add up. `allowed` holds flat real vectors."""
        vectors = {name: flat(widen(got[name])) for name in names if got[name].numel()}
        rounding = {k: 64 * self.arithmetic.roundoff * v.abs() for k, v in vectors.items()}
        slope = self.neighbourhood.unshared(vectors, rounding | allowed)
        return [self.mismatch_at(slope, got[slope.name])] if slope else []

    def mismatch(
        self, key: Key, got: torch.Tensor | None, truth: torch.Tensor, comparison: Comparison
    ) -> Mismatch:
        """At the worst entry of a comparison."""
        assert comparison.shares is not None and comparison.allowed is not None
        index = index_of(int(comparison.shares.argmax()), truth.shape)
        return Mismatch(
            *key,
            got,
            index,
            {self.oracle_name: truth[index].item()},
            comparison.allowed[index].item(),
            truth,
            comparison.shares,
            comparison.bias,
            comparison.resolution or 0.0,
        )

    def mismatch_at(self, slope: Slope, got: torch.Tensor | None) -> Mismatch:
        """At the entry whose slope is known. A complex one keeps the kernel's other part."""
        index, expected = self._index(slope), complex(slope.value)
        if self.point.inputs[slope.name].is_complex():
            entry = 0j if got is None else complex(got[index].item())
            pair = (entry.real, slope.value) if slope.position % 2 else (slope.value, entry.imag)
            expected = complex(*pair)
        rounding = 64 * self.arithmetic.roundoff * abs(slope.value) if slope.sides else 0.0
        is_real = not self.point.inputs[slope.name].is_complex()
        return Mismatch(
            Part.GRADIENT,
            slope.name,
            got,
            index,
            {"either side" if slope.sides else "numerical": slope.value if is_real else expected},
            slope.allowed + rounding,
            bias=None if slope.factor is None else slope.factor - 1,
            tolerated_bias=abs(slope.allowed / slope.value) if slope.value else 0.0,
            sides=slope.sides,
            is_shared=slope.is_shared,
            singularity=slope.singularity,
        )

    def _index(self, slope: Slope) -> tuple[int, ...]:
        tensor = self.point.inputs[slope.name]
        return index_of(slope.position // (1 + tensor.is_complex()), tensor.shape)
