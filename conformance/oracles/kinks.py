"""Judging a gradient where the function may not be smooth, by the gradients all around it."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch

from conformance.boundary import Raised
from conformance.dtypes import widen
from conformance.execution.function import Answer, promote
from conformance.facts import Fact
from conformance.oracles import allowance_terms
from conformance.oracles.differences import flat, moved, step_scales
from conformance.oracles.mismatch import Slope
from conformance.oracles.numerical import Noise, signed_direction, tie_keeping_direction
from conformance.oracles.rounding import TieBreaking
from conformance.oracles.samples import as_wide_float
from conformance.oracles.sources import Oracle, Point
from conformance.trees import Tensors

_FARTHER = 16
_PAIRS = 8
_PAIRS_AT_A_TIE = 40
_MOST_SUSPECTS = 4


def _between(name: str, position: int, low: float, high: float, is_shared: bool = False) -> Slope:
    return Slope(name, position, (low + high) / 2, (high - low) / 2, None, (low, high), is_shared)


def _is_pole(near: torch.Tensor, far: torch.Tensor) -> torch.Tensor:
    """Return where the neighbours' gradients, one in each row, grow towards the point."""
    return near.abs().amax(0) > 2 * far.abs().amax(0)


def _ramp(tensor: torch.Tensor, place: int) -> torch.Tensor:
    """Rises along the entries, and from each input to the next, so that it breaks every tie."""
    scales = step_scales(tensor)
    rising = torch.linspace(0.25, 1, len(scales), dtype=scales.dtype, device=scales.device)
    return scales * (rising + place)


class Neighbourhood:
    """An oracle's answers very near the point, at two distances.

    What differs between neighbours and does not shrink with the distance is a kink if it is the
    gradient, and a jump if it is the output.
    """

    def __init__(self, oracle: Oracle, point: Point, unit: float) -> None:
        self._oracle, self._cotangents, self._wrt = oracle, point.cotangents, point.wrt
        self._point = promote(point.inputs, oracle.precision)
        self._distance = unit ** (9 / 16)
        self._jumps: Tensors = {}
        self._apart: dict[int, list[Answer]] = {}
        self._rings: dict[int, list[list[Answer]]] = {1: [], _FARTHER: []}  # pairs, by distance

    def _answer(self, direction: Tensors, distance: float) -> Answer | None:
        point = moved(self._point, direction, distance)
        try:
            return self._oracle.answer(point, self._cotangents, self._wrt)
        except Raised:  # the point is on the edge of the domain
            return None

    def _either_way(self, direction: Tensors, distance: float) -> list[Answer]:
        return [found for sign in (1, -1) if (found := self._answer(direction, sign * distance))]

    def _both_sides(self, direction: Tensors) -> tuple[list[Answer], list[Answer]]:
        near, far = (self._either_way(direction, each * self._distance) for each in (1, _FARTHER))
        return near, far

    def _ring(self, pairs: int, farther: int) -> list[Answer]:
        known = self._rings[farther]
        while len(known) < pairs:
            direction = signed_direction(self._point, list(self._wrt), 1000 * len(known))
            if len(known) == _PAIRS - 1:
                # Along a ramp the first of any tied entries wins, and against it the last.
                direction = {k: _ramp(self._point[k], place) for place, k in enumerate(self._wrt)}
            known.append(self._either_way(direction, farther * self._distance))
        return [answer for pair in known[:pairs] for answer in pair]

    def _random(self, pairs: int) -> tuple[list[Answer], list[Answer]]:
        return self._ring(pairs, 1), self._ring(pairs, _FARTHER)

    @cached_property
    def _centre(self) -> Answer:
        return self._oracle.answer(self._point, self._cotangents, self._wrt)

    @cached_property
    def one_neighbour(self) -> Answer | None:
        return self._answer(signed_direction(self._point, list(self._wrt), 0), self._distance)

    def jumps(self, name: str) -> torch.Tensor:
        """Return which entries of an output jump, or stop being finite, next to the point."""
        if name not in self._jumps:
            self._jumps[name] = self._find_jumps(name)
        return self._jumps[name]

    def _find_jumps(self, name: str) -> torch.Tensor:
        centre = as_wide_float(self._centre.outputs[name])
        moves = []
        for answers in self._random(_PAIRS):
            outputs = [
                as_wide_float(each.outputs[name]) for each in answers if name in each.outputs
            ]
            if len(outputs) < 2 * _PAIRS or any(each.shape != centre.shape for each in outputs):
                return torch.ones_like(centre, dtype=torch.bool)
            moves.append((torch.stack(outputs) - centre).abs().nan_to_num(math.inf).amax(0))
        near, far = moves
        noise = self._distance * centre.abs().nan_to_num(0, 0, 0).max() if centre.numel() else 0
        return centre.isfinite() & (near >= far / 3) & (near > noise + 1e-12)

    def jumps_behind(self, is_finite: bool) -> Tensors:
        """Return the jumping entries that a gradient may have passed through, by output.

        A finite gradient has not passed where the cotangent is zero, but a NaN may have.
        """
        behind = {
            name: self.jumps(name) & ((cotangent != 0) | (not is_finite)).to(self.jumps(name))
            for name, cotangent in self._cotangents.items()
        }
        return {name: each for name, each in behind.items() if each.any()}

    def _passes_a_jump(self, name: str, position: int, is_finite: bool) -> bool:
        """Return whether an entry of a gradient may have come through an entry that jumps.

        A finite one has, if pushing its input and those equal to it moves such an entry. A NaN
        may have spread from any of them.
        """
        behind = self.jumps_behind(is_finite)
        if not (behind and is_finite):
            return bool(behind)
        values = flat(self._point[name])
        push = step_scales(self._point[name]) * (values == values[position])
        pushed = self._either_way({name: push}, self._distance)
        for output, jumps in behind.items():
            centre = self._centre.outputs[output]
            outputs = [each.outputs.get(output) for each in pushed]
            if len(outputs) < 2 or any(e is None or e.shape != centre.shape for e in outputs):
                return True
            if any(((each != centre) & jumps).any() for each in outputs):
                return True
        return False

    def gradients(self, name: str, pairs: int) -> torch.Tensor:
        """One flat real row for each of the near neighbours."""
        return self._gradients(self._ring(pairs, 1), name)

    def _gradients(self, answers: list[Answer], name: str) -> torch.Tensor:
        like = widen(self._point[name])
        found = [answer.gradients[name] for answer in answers] or [like * math.nan]
        return torch.stack(
            [flat(torch.zeros_like(like) if each is None else each.to(like)) for each in found]
        )

    def doubt(
        self, name: str, got: torch.Tensor, relative: float, floor: float, noise: Noise
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Where a flat gradient differs from one neighbour's, and by how much rounding could."""
        if not len(got) or self.one_neighbour is None:
            return None
        (nearby,) = self._gradients([self.one_neighbour], name)
        peak = nearby.abs().nan_to_num(0, 0, 0).max().item()
        allowed = relative * peak + floor
        wrong = ~((got - nearby).abs() <= allowed) & nearby.isfinite()
        if not wrong.any():
            return None
        return wrong, noise.scatter(name).nan_to_num(0, 0).clamp_max(peak / 4) + allowed

    def unsupported(
        self,
        name: str,
        got: torch.Tensor,
        wrong: torch.Tensor,
        allowed: torch.Tensor,
        truth: torch.Tensor | None,
    ) -> Slope:
        """Return one of the `wrong` entries. It has a singularity only if they all have one.

        All are flat real vectors. `truth` is the gradient at the point, if it can be trusted.
        """
        for pairs in (1, _PAIRS):
            near, far = (self._gradients(answers, name) for answers in self._random(pairs))
            if truth is not None:
                near, far = torch.cat([near, truth[None]]), torch.cat([far, truth[None]])
            low, high = near.amin(0), near.amax(0)
            kinked = ~(high - low <= torch.maximum((far.amax(0) - far.amin(0)) / 4, allowed))
            if truth is not None and not kinked.any() and not self._has_ties(name):
                break
        # Tied entries can trade places in more ways than a few neighbours show.
        groups = flat(self._point[name]).unique(return_inverse=True)[1]
        among = kinked.long().new_zeros(len(got)).scatter_reduce(0, groups, kinked.long(), "amax")
        tied = among[groups].bool()
        low = low.where(
            ~tied, low.scatter_reduce(0, groups, low, "amin", include_self=False)[groups]
        )
        high = high.where(
            ~tied, high.scatter_reduce(0, groups, high, "amax", include_self=False)[groups]
        )
        outside = (torch.maximum(low - got, got - high) / allowed).nan_to_num(math.inf, math.inf)
        outside = outside.where(wrong & near.isfinite().all(0), -math.inf)
        if truth is not None:
            outside = outside.where(tied | ~wrong, math.inf)
        first = int(wrong.nonzero()[0])
        explained = replace(
            _between(name, first, low[first].item(), high[first].item()), singularity=Fact.KINK
        )
        # Only a few entries are examined, and poles must not take the place of the others.
        outside = outside.where(~_is_pole(near, far), -math.inf)
        for position in outside.topk(min(_MOST_SUSPECTS, len(got))).indices.tolist():
            if outside[position] <= 1:
                break
            found = self._examine(name, position, got, allowed, near, far, truth is not None)
            if not found.singularity and tied[position]:
                # Of the ways to order several tied values, a few neighbours show only a few.
                more = self._random(_PAIRS_AT_A_TIE if len(got) <= 2**14 else _PAIRS)
                near, far = (
                    torch.cat([known, self._gradients(answers, name)])
                    for known, answers in zip((near, far), more, strict=True)
                )
                found = self._examine(name, position, got, allowed, near, far, truth is not None)
            if not found.singularity:
                return found
            if found.singularity is Fact.JUMP:
                explained = found
        return explained

    def _has_ties(self, name: str) -> bool:
        values = flat(self._point[name])
        return len(values.unique()) < len(values)

    def _examine(
        self,
        name: str,
        position: int,
        got: torch.Tensor,
        allowed: torch.Tensor,
        near: torch.Tensor,
        far: torch.Tensor,
        is_trusted: bool,
    ) -> Slope:
        """Return the range of one entry's slopes, with that entry also pushed each way alone."""
        scales = step_scales(self._point[name])
        push = torch.zeros_like(scales)
        push[position] = scales[position]
        near, far = (
            torch.cat([known[:, position], self._gradients(answers, name)[:, position]])
            for known, answers in zip((near, far), self._both_sides({name: push}), strict=True)
        )
        low, high, value = near.min().item(), near.max().item(), got[position].item()
        width, slack = high - low, allowed[position].item()
        far_width = (far.max() - far.min()).item()
        found = _between(name, position, low, high)
        at_jump = replace(found, singularity=Fact.JUMP)
        if is_trusted and width <= max(far_width / 4, slack):
            # The slope is smooth here, so the mismatch stands, unless it is a NaN from a jump.
            return at_jump if math.isnan(value) and self.jumps_behind(is_finite=False) else found
        at_kink = replace(found, singularity=Fact.KINK)
        if not math.isfinite(width + far.sum().item()):
            return at_kink
        drift = max(abs(far.min().item() - low), abs(far.max().item() - high))
        gap = max(low - value, value - high) if math.isfinite(value) else math.inf
        if _is_pole(near, far) or gap <= slack + 4 * drift:
            return at_kink
        if self._passes_a_jump(name, position, math.isfinite(value)):
            return at_jump
        if width > 4 * far_width:
            # Sides that meet farther out are no kink's, but those of an `eps`.
            return _between(name, position, far.mean().item(), far.mean().item())
        # Where many kinks meet, the neighbours show only some of the valid values.
        # The point's own gradient is no side: a convention, such as 0 for `abs`, lies between them.
        between = torch.minimum(near - low, high - near) > width / 64 + slack
        has_many_sides = between.sum() > (1 if is_trusted else 0)
        if has_many_sides and gap < allowance_terms.MANY_SIDES * width:
            return at_kink
        # Rounding crosses the kinks too, and so the slack may be wider than the sides that show.
        is_kink = width > min(slack, max(far_width / 4, slack / 16)) and math.isfinite(value)
        return at_kink if is_kink and self._is_a_sum(name, position, value, slack) else found

    def _is_a_sum(self, name: str, position: int, value: float, slack: float) -> bool:
        """Whether inner kinks, each taking a side of its own, can add up to this value.

        One input may decide many of them at once, and then its neighbours show only two sums.
        """
        if not (answers := self._with_sides_apart(_FARTHER)):
            return False
        sums = self._gradients(answers, name)[:, position]
        low, high = sums.min().item(), sums.max().item()
        between = torch.minimum(sums - low, high - sums) > (high - low) / 64 + slack
        if not max(low - value, value - high) <= slack + (high - low) * bool(between.sum() > 1):
            return False
        # The sides of a kink stay put under stronger noise. A quotient of tiny numbers does not.
        noisier = self._gradients(self._with_sides_apart(_FARTHER**2), name)[:, position]
        return bool(noisier.max() - noisier.min() <= _FARTHER / 4 * (high - low) + slack)

    def _with_sides_apart(self, noise: int) -> list[Answer]:
        """Return answers in which each computed entry is moved by so many near distances."""
        if noise not in self._apart:
            self._apart[noise] = answers = []
            for seed in range(allowance_terms.INNER_KINK_SAMPLES):
                direction = signed_direction(self._point, list(self._wrt), 1000 * seed)
                point = moved(self._point, direction, self._distance)
                with suppress(Raised), TieBreaking(seed, noise * self._distance).active():
                    answers.append(self._oracle.answer(point, self._cotangents, self._wrt))
        return self._apart[noise]

    def unshared(self, got: Tensors, allowed: Tensors) -> Slope | None:
        """Along a ridge the function is smooth, so there all valid gradients have one slope."""
        ridge = {name: tie_keeping_direction(self._point[name], 0) for name in got}
        near, far = (
            {name: self._gradients(answers, name) for name in got}
            for answers in self._random(_PAIRS)
        )
        slopes = torch.cat([sum((side[k] @ ridge[k]).cpu() for k in got) for side in (near, far)])  # type: ignore[misc]
        claimed = sum(got[name] @ ridge[name] for name in got)
        slack = sum((allowed[name] * ridge[name]).abs().sum() for name in got)
        if not abs(claimed - slopes.mean()) > 8 * (slopes.max() - slopes.min()) + slack:
            return None
        excess = {name: ((got[name] - near[name].mean(0)) * ridge[name]).abs() for name in got}
        name = max(excess, key=lambda each: excess[each].max().item())
        position = int(excess[name].argmax())
        low, high = near[name][:, position].aminmax()
        found = _between(name, position, low.item(), high.item(), is_shared=True)
        return replace(found, singularity=Fact.of(JUMP=self.jumps_behind(is_finite=True)))
