"""An oracle's answers at points very near a given one, and the jumps that they reveal.

Neighbours come in pairs, one to each side along a direction, and at two distances: near, and
`FARTHER` times as far. A smooth quantity changes `FARTHER` times as much at the far ones. One that
changes as much at the near ones is discontinuous. For an output that is a jump, and for a gradient
it is a kink, which `kinks.py` judges.
"""

import math
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from conformance.boundary import Raised
from conformance.dtypes import widen
from conformance.execution.function import Answer, promote
from conformance.oracles import allowance_terms
from conformance.oracles.allowance import as_wide_float
from conformance.oracles.differences import as_vector, finite_sizes, flat, moved, step_scales
from conformance.oracles.numerical import signed_direction
from conformance.oracles.rounding import TieBreaking
from conformance.oracles.sources import Oracle, Point
from conformance.trees import Tensors

FARTHER = 16
PAIRS = 8  # the usual number; the last of them lies along a ramp
# The near distance is this power of the roundoff: well above rounding, and below any curvature.
_DISTANCE_POWER = 9 / 16
_JUMP_SHARE = 1 / 3  # of the far change: a near change as large as this has not shrunk


class Slopes(NamedTuple):
    """The gradients of the near and of the far neighbours, with a row for each neighbour."""

    near: torch.Tensor
    far: torch.Tensor

    def joined(self, other: "Slopes") -> "Slopes":
        return Slopes(torch.cat([self.near, other.near]), torch.cat([self.far, other.far]))

    def at(self, position: int) -> "Slopes":
        return Slopes(self.near[:, position], self.far[:, position])


class Neighbourhood:
    """The neighbours of one point. Each is evaluated when it is first needed."""

    def __init__(self, oracle: Oracle, point: Point, unit: float) -> None:
        self.inputs = promote(point.inputs, oracle.precision)
        self._oracle, self._cotangents, self._wrt = oracle, point.cotangents, list(point.wrt)
        self._distance = unit**_DISTANCE_POWER
        self._jump_heights: Tensors = {}
        self._pairs: dict[int, list[list[Answer]]] = {1: [], FARTHER: []}  # by distance
        self._tie_broken: dict[int, list[Answer]] = {}  # by the size of the noise

    @cached_property
    def one_neighbour(self) -> Answer | None:
        """The answer at one near point, or None if the oracle raises there."""
        return self._answer(self._direction(0), 1)

    def rows(self, answers: list[Answer], name: str) -> torch.Tensor:
        """Return one gradient of each answer as a flat row.

        With no answer, the row is the point's own gradient, since nothing shows a kink.
        """
        like = widen(self.inputs[name])
        gradients = [answer.gradients[name] for answer in answers or [self._centre]]
        filled = (torch.zeros_like(like) if row is None else row.to(like) for row in gradients)
        return torch.stack([flat(row) for row in filled])

    def gradients(self, name: str, pairs: int) -> torch.Tensor:
        """Return the gradients at so many pairs of near neighbours, as rows."""
        return self.rows(self._answers(pairs, 1), name)

    def slopes(self, name: str, pairs: int) -> Slopes:
        """Return the gradients at so many pairs of near and of far neighbours."""
        return Slopes(self.gradients(name, pairs), self.rows(self._answers(pairs, FARTHER), name))

    def slopes_along(self, name: str, direction: torch.Tensor) -> Slopes:
        """Return the gradients at the neighbours along one direction of this input."""
        near, far = (self._pair({name: direction}, distance) for distance in (1, FARTHER))
        return Slopes(self.rows(near, name), self.rows(far, name))

    def with_ties_broken(self, noise: int) -> list[Answer]:
        """Return near answers in which each computed entry moves by `noise` near distances."""
        if noise not in self._tie_broken:
            self._tie_broken[noise] = answers = []
            for seed in range(allowance_terms.INNER_KINK_SAMPLES):
                inputs = moved(self.inputs, self._direction(seed), self._distance)
                with suppress(Raised), TieBreaking(seed, noise * self._distance).active():
                    answers.append(self._oracle.answer(inputs, self._cotangents, self._wrt))
        return self._tie_broken[noise]

    def jumps(self, name: str) -> torch.Tensor:
        """Return which entries of an output jump, or stop being finite, next to the point."""
        return self.jump_heights(name) > 0

    def jump_heights(self, name: str) -> torch.Tensor:
        """Return how far each entry of an output jumps: infinitely, where the domain ends."""
        if name not in self._jump_heights:
            self._jump_heights[name] = self._measure_jumps(name)
        return self._jump_heights[name]

    def jumps_behind(self, is_finite: bool) -> Tensors:
        """Return the jumping entries that a gradient may have passed through, by output.

        A finite gradient has not passed where the cotangent is zero, but a NaN may have.
        """
        behind = {}
        for name, cotangent in self._cotangents.items():
            jumps = self.jumps(name)
            if is_finite:
                jumps = jumps & (cotangent != 0).to(jumps)
            if jumps.any():
                behind[name] = jumps
        return behind

    def passes_a_jump(self, name: str, position: int, is_finite: bool) -> bool:
        """Return whether an entry of a gradient may have come through an entry that jumps.

        A finite one has, if moving its input and those equal to it moves such an entry. A NaN
        may have spread from any of them.
        """
        behind = self.jumps_behind(is_finite)
        if not (behind and is_finite):
            return bool(behind)
        values = as_vector(self.inputs[name])
        pair = self._pair({name: step_scales(self.inputs[name]) * (values == values[position])}, 1)
        if len(pair) < 2:
            return True
        for output_name, jumps in behind.items():
            centre = self._centre.outputs[output_name]
            for answer in pair:
                output = answer.outputs.get(output_name)
                if output is None or output.shape != centre.shape:
                    return True
                if ((output != centre) & jumps).any():
                    return True
        return False

    def _measure_jumps(self, name: str) -> torch.Tensor:
        centre = as_wide_float(self._centre.outputs[name])
        if not self._answers(PAIRS, 1):  # the oracle takes no other point, so nothing shows a jump
            return torch.zeros_like(centre.real)
        changes = []
        for distance in (1, FARTHER):
            nearby = [answer.outputs for answer in self._answers(PAIRS, distance)]
            outputs = [as_wide_float(tensors[name]) for tensors in nearby if name in tensors]
            if len(outputs) < 2 * PAIRS or any(output.shape != centre.shape for output in outputs):
                return torch.full_like(centre.real, math.inf)
            change = (torch.stack(outputs) - centre).abs().nan_to_num(math.inf, math.inf)
            changes.append(change.amax(0))
        near, far = changes
        noise = self._distance * finite_sizes(centre).max() if centre.numel() else 0
        is_jump = centre.isfinite() & (near >= _JUMP_SHARE * far) & (near > noise + 1e-12)
        return near.where(is_jump, 0)

    @cached_property
    def _centre(self) -> Answer:
        return self._oracle.answer(self.inputs, self._cotangents, self._wrt)

    def _direction(self, number: int) -> Tensors:
        return signed_direction(self.inputs, self._wrt, 1000 * number)  # each input takes a seed

    def _ramp(self) -> Tensors:
        """Return a direction that rises along the entries, and from each input to the next.

        Along it the last of any tied entries is the largest, and against it the first.
        """
        direction = {}
        for place, name in enumerate(self._wrt):
            scales = step_scales(self.inputs[name])
            rising = torch.linspace(0.25, 1, len(scales), dtype=scales.dtype, device=scales.device)
            direction[name] = scales * (rising + place)
        return direction

    def _answers(self, pairs: int, distance: int) -> list[Answer]:
        known = self._pairs[distance]
        while len(known) < pairs:
            direction = self._ramp() if len(known) == PAIRS - 1 else self._direction(len(known))
            known.append(self._pair(direction, distance))
        return [answer for pair in known[:pairs] for answer in pair]

    def _pair(self, direction: Tensors, distance: int) -> list[Answer]:
        """Return the answers on those sides along a direction where the oracle does not raise.

        It may raise on both because it insists on a structure, such as symmetry. Entries of equal
        size then move together.
        """

        def along(direction: Tensors) -> list[Answer]:
            answers = self._answer(direction, distance), self._answer(direction, -distance)
            return [answer for answer in answers if answer]

        return along(direction) or along(
            {name: _with_equals(vector, self.inputs[name]) for name, vector in direction.items()}
        )

    def _answer(self, direction: Tensors, distance: int) -> Answer | None:
        """Return the answer at so many near distances, or None if the oracle raises there."""
        inputs = moved(self.inputs, direction, distance * self._distance)
        try:
            return self._oracle.answer(inputs, self._cotangents, self._wrt)
        except Raised:  # the point is on the edge of the domain
            return None


def _with_equals(direction: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return a direction that moves each entry with all others of the same size.

    For a positive direction, zeros rise and the others shrink, which stays within any range.
    """
    values = as_vector(tensor)
    groups = values.abs().unique(return_inverse=True)[1]
    signs = torch.zeros_like(direction).index_add_(0, groups, direction)[groups].sign()
    return signs * step_scales(tensor) * (-values.sign()).where(values != 0, 1)
