"""One function at one point, with its oracle and its allowance. It says if an answer is right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from conformance.dtypes import is_inexact
from conformance.execution.function import Answer, Function
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.allowance import Allowance, RoundingSamples, as_wide_float
from conformance.oracles.comparison import CONFIRMING_SAMPLES, Comparison, TensorError
from conformance.oracles.differences import as_vector, flat, per_real, unflat
from conformance.oracles.kinks import SuspectGradient, unshared_entry
from conformance.oracles.mismatch import Key, Mismatch, Part, Slope, entry_of, index_of, unexplained
from conformance.oracles.neighbourhood import Neighbourhood
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.sources import Oracle, Point
from conformance.trees import Tensors

_SIDE_ROUNDINGS = 64  # roundoffs by which a subgradient may lie outside the one-sided slopes
_DISTINCT_SIDES = 1e-6  # relative: one-sided slopes that are closer than this are not shown
_KINKED_SHARE = 1 / 4  # of a bias: entries that change by less between neighbours are not its cause
_POLE_SHARE = 1 / 2  # of a jump: an entry that rounding moves this far has no digit left
_SMOOTH_CHANGE = 1e3  # roots of the oracle's roundoff: the most that a smooth gradient changes


@dataclass
class Assessment:
    """The judgement of several outputs, or of several gradients."""

    right: dict[str, Comparison] = field(default_factory=dict)
    mismatches: list[Mismatch] = field(default_factory=list)

    @property
    def wrong(self) -> list[Mismatch]:
        return unexplained(self.mismatches)

    @property
    def is_singular(self) -> bool:
        return any(mismatch.singularity for mismatch in self.mismatches)


@dataclass(frozen=True)
class Problem:
    """A point, the oracle that knows the answer there, and the arithmetic that may round it."""

    oracle: Oracle
    oracle_name: str
    model: Function  # whose rounding sets the allowance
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
        return not self.arithmetic.is_of_reference

    def at_roundoff(self, least: float) -> "Problem":
        """Return the same problem in an arithmetic whose roundoff is at least this."""
        return replace(self, arithmetic=replace(self.arithmetic, least_roundoff=least))

    def filled(self, answer: Answer) -> Tensors:
        """Return an answer's gradients, with zeros for the missing ones."""
        return {
            name: torch.zeros_like(self.point.inputs[name]) if gradient is None else gradient
            for name, gradient in answer.gradients.items()
        }

    def compare(
        self, key: Key, got: torch.Tensor, truth: torch.Tensor, measure: bool = False
    ) -> Comparison:
        """Return how two tensors compare. `measure` asks for a resolution even within the floor."""
        allowance = self.allowance
        if not truth.numel():
            return Comparison(0.0, False, is_zero=True)
        comparison = TensorError(got, truth, key, allowance).judge(self.samples, measure)
        if key[0] is Part.OUTPUT and comparison.is_partial and not comparison.is_wrong:
            unmasked = self._unmasked(key[1], got, truth)
            if unmasked is not None:
                shares = torch.where(unmasked, math.inf, 0.0)
                return Comparison(math.inf, True, None, torch.zeros_like(shares), shares)
        return comparison

    def _unmasked(self, name: str, got: torch.Tensor, truth: torch.Tensor) -> torch.Tensor | None:
        """Return where the oracle masks an entry and the kernel does not, or None if nowhere.

        Any number below all finite entries masks as well as minus infinity does.
        """
        if truth.is_complex():
            return None
        truth = truth.to(got.device)
        lowest = truth.nan_to_num(0, 0, 0).min().clamp_max(0)
        unmasked = truth.isneginf() & ~(as_wide_float(got) < lowest)
        if unmasked.any():
            unmasked &= self.masked(name).to(got.device)
        return unmasked if unmasked.any() else None

    def masked(self, name: str) -> torch.Tensor:
        """Return which entries of a real output the oracle masks with minus infinity.

        Unlike a pole, such as log(0), a mask is still there at a neighbouring point.
        """
        truth, neighbour = self.truth.outputs[name], self.neighbourhood.one_neighbour
        nearby = neighbour.outputs.get(name) if neighbour else None
        if nearby is None or nearby.shape != truth.shape:
            return torch.zeros_like(truth, dtype=torch.bool)
        return truth.isneginf() & nearby.isneginf()

    def assess_outputs(
        self, outputs: Tensors, exact_at_jumps: bool = False, measure: bool = False
    ) -> Assessment:
        """Return which outputs are right. One that differs only where it jumps is marked so."""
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
                shares = comparison.shares.masked_fill(self._at_jumps(name, got, comparison), 0)
                if shares.max() <= 1:
                    mismatch = replace(mismatch, singularity=Fact.JUMP)
                else:
                    mismatch = self.mismatch(key, got, truth, replace(comparison, shares=shares))
            assessment.mismatches.append(mismatch)
        return assessment

    def _at_jumps(self, name: str, got: torch.Tensor, comparison: Comparison) -> torch.Tensor:
        """Return the entries of an output whose value may be that of another side of a jump.

        A NaN is no side of a finite jump. But where rounding alone moves the entry as far, the
        point may really be a pole. And float16 loses the `eps` that would prevent a NaN.
        """
        assert comparison.allowed is not None
        heights = self.neighbourhood.jump_heights(name).to(got.device)
        if self.arithmetic.dtype == torch.float16:
            return heights > 0
        may_be_pole = heights.isinf() | (comparison.allowed > _POLE_SHARE * heights)
        return (heights > 0) & (may_be_pole | as_wide_float(got).isfinite())

    def assess_gradients(
        self, answer: Answer, names: Sequence[str], measure: bool = False
    ) -> Assessment:
        """Return which gradients are right. One that differs only at kinks is marked so."""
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
            if slope := self.unshared(filled, names, allowed):
                assessment.mismatches.append(self.mismatch_at(slope, filled[slope.name]))
        return assessment

    def _at_kinks(self, mismatch: Mismatch, got: torch.Tensor, allowed: torch.Tensor) -> Mismatch:
        """Return the mismatch with the singularity that explains it, or the slopes it misses."""
        name, truth = mismatch.name, mismatch.truth
        assert truth is not None and mismatch.shares is not None
        if mismatch.bias is not None:
            if allowance_terms.BIAS_AT_A_KINK and self._is_bias_at_kinks(name, got, mismatch.bias):
                return replace(mismatch, singularity=Fact.KINK)
            return mismatch
        suspect = SuspectGradient(
            self.neighbourhood, name, as_vector(got), allowed, as_vector(truth)
        )
        slope = suspect.unsupported_entry(per_real(mismatch.shares > 1, truth))
        if slope.singularity:
            return replace(mismatch, singularity=slope.singularity)
        assert slope.sides
        low, high = slope.sides
        if not high - low > abs(mismatch.allowed) + _DISTINCT_SIDES * abs(high):
            return mismatch
        index = entry_of(slope.position, self.point.inputs[name])
        expected = {self.oracle_name: truth[index].item()}
        return replace(mismatch, index=index, expected=expected, sides=slope.sides)

    def _is_bias_at_kinks(self, name: str, got: torch.Tensor, bias: float) -> bool:
        """Return whether a bias lies in the entries that change at the neighbouring points."""
        truth = as_wide_float(self.true_gradients[name])
        least = max(_KINKED_SHARE * abs(bias), _SMOOTH_CHANGE * self.oracle_roundoff**0.5)
        nearby = self.neighbourhood.gradients(name, pairs=2)
        changes = unflat((nearby - flat(truth)).abs().amax(0), truth).abs()
        if changes.norm() < least * truth.norm():
            return False
        off_kinks = as_wide_float(got).to(truth).where(changes < least * truth.abs(), truth)
        return not self.compare((Part.GRADIENT, name), off_kinks, truth).is_wrong

    def unshared(self, got: Tensors, names: Sequence[str], allowed: Tensors) -> Slope | None:
        """Return the entry that is most to blame, if the gradients of tied entries do not add up.

        `allowed` holds a flat allowance for each gradient that was found to differ.
        """
        vectors = {name: as_vector(got[name]) for name in names if got[name].numel()}
        relative = _SIDE_ROUNDINGS * self.arithmetic.roundoff
        rounding = {name: relative * vector.abs() for name, vector in vectors.items()}
        return unshared_entry(self.neighbourhood, vectors, rounding | allowed)

    def mismatch(
        self, key: Key, got: torch.Tensor | None, truth: torch.Tensor, comparison: Comparison
    ) -> Mismatch:
        """Return the mismatch at the worst entry of a comparison."""
        shares, bias, tolerated = comparison.shares, comparison.bias, comparison.resolution or 0.0
        assert shares is not None and comparison.allowed is not None
        index = index_of(int(shares.argmax()), truth.shape)
        expected = {self.oracle_name: truth[index].item()}
        allowed = comparison.allowed[index].item()
        return Mismatch(*key, got, index, expected, allowed, truth, shares, bias, tolerated)

    def mismatch_at(self, slope: Slope, got: torch.Tensor | None) -> Mismatch:
        """Return the mismatch at the entry whose slope is known."""
        like = self.point.inputs[slope.name]
        index = entry_of(slope.position, like)
        expected: complex = slope.value
        if like.is_complex():  # the slope is of one part, and the other stays the kernel's
            entry = 0j if got is None else complex(got[index].item())
            pair = (entry.real, slope.value) if slope.position % 2 else (slope.value, entry.imag)
            expected = complex(*pair)
        allowed = slope.allowed
        if slope.sides:
            allowed += _SIDE_ROUNDINGS * self.arithmetic.roundoff * abs(slope.value)
        return Mismatch(
            Part.GRADIENT,
            slope.name,
            got,
            index,
            {"either side" if slope.sides else "numerical": expected},
            allowed,
            bias=None if slope.factor is None else slope.factor - 1,
            tolerated_bias=abs(slope.allowed / slope.value) if slope.value else 0.0,
            sides=slope.sides,
            is_shared=slope.is_shared,
            singularity=slope.singularity,
        )
