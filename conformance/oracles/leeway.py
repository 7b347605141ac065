"""Honest rounding that sampling cannot show, estimated from the sizes of things instead."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from conformance.dtypes import is_inexact, widen
from conformance.oracles.allowance import Key, parts
from conformance.oracles.comparison import BlindSpots
from conformance.oracles.rounding import Arithmetic
from conformance.oracles.sources import Oracle
from conformance.trees import Tensors

# With no reference, the kernel's own intermediates may all be out of sight. Differences still
# hold its formula to a few roundoffs.
_HIDDEN_ROUNDINGS = 512


@dataclass
class Leeway:
    oracle: Oracle
    oracle_roundoff: float
    arithmetic: Arithmetic
    inputs: Tensors
    outputs: Tensors
    cotangents: Tensors
    wrt: Sequence[str]

    def blind_spots(self, part: str, name: str) -> BlindSpots:
        unit, is_hidden = self.arithmetic.sum_roundoff, not self.arithmetic.trusted
        relative = absolute = 0.0
        if is_hidden:
            extents = [extent for each in self.inputs.values() for extent in each.shape]
            relative = unit * (_HIDDEN_ROUNDINGS + max(extents, default=0) / 4)
        if part == "output":
            scale = self._largest_input if is_hidden else 0.0
            return BlindSpots(relative, 0.0, 2**-44 * scale, 8 * unit * scale)
        scale = self._largest_cotangent
        if is_hidden and (mass := _mass(self.inputs[name])):
            # By dimensional analysis, the terms of a gradient are about this large.
            absolute = _HIDDEN_ROUNDINGS * unit * min(self._energy / mass, 2**8 * scale)
        zero_below = min(2**12 * self.oracle_roundoff, 2**-18) * scale
        return BlindSpots(relative, absolute, zero_below, 2**12 * unit * scale)

    def in_a_tail(self, part: str, name: str) -> BlindSpots | None:
        """Far out in a tail every entry is tiny, yet `1 - sigmoid(x)` is still an honest formula.

        So where inputs are large, a result may err as it would with them scaled down to about 1.
        """
        if not (peak := self._peaks_at_unit_scale.get((part, name))):
            return None
        blind, spare = self.blind_spots(part, name), 4 * self.arithmetic.roundoff * peak
        return replace(
            blind, absolute=blind.absolute + spare, around_zero=blind.around_zero + spare
        )

    @cached_property
    def _largest_cotangent(self) -> float:
        return _largest(self.cotangents.values())

    @cached_property
    def _largest_input(self) -> float:
        return _largest(self.inputs[name] for name in self.wrt)

    @cached_property
    def _energy(self) -> float:
        return sum(_mass(v * self.outputs[k].to(v.device)) for k, v in self.cotangents.items())

    @cached_property
    def _peaks_at_unit_scale(self) -> dict[Key, float]:
        scales = {k: widen(self.inputs[k]).abs().square().mean().sqrt().item() for k in self.wrt}
        scaled = {k: self.inputs[k] / scale for k, scale in scales.items() if 4 < scale < math.inf}
        if not scaled or self.arithmetic.per_entry:
            return {}
        try:
            answer = self.oracle.answer(self.inputs | scaled, self.cotangents, self.wrt)
        except Exception:  # the scaled inputs are outside the domain
            return {}
        return {
            key: each.abs().nan_to_num(0, 0, 0).max().item()
            for key, each in parts(answer).items()
            if each.numel() and is_inexact(each.dtype)
        }


def _largest(tensors: Iterable[torch.Tensor]) -> float:
    sizes = [each.abs().max().item() for each in tensors if each.numel()]
    return max(sizes, default=0.0) if math.isfinite(sum(sizes)) else 0.0


def _mass(tensor: torch.Tensor) -> float:
    return widen(tensor).abs().nan_to_num(0, 0, 0).sum().item()
