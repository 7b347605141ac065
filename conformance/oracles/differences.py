"""Directional derivatives by central differences, each with an estimate of its own error."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from conformance.boundary import Raised
from conformance.dtypes import roundoff, widen
from conformance.execution.function import require_outputs
from conformance.generator.floats import masked_entries
from conformance.trees import Tensors

# May overwrite the tensors that it is given.
Forward = Callable[[Tensors], Tensors]
_ABSORBING = 1e12  # a mask of this size rounds away whatever is added to it, in float64 too


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """As a vector of reals, in which the gradient of a complex tensor is an ordinary one."""
    plain = tensor.resolve_conj().resolve_neg()
    return (torch.view_as_real(plain) if plain.is_complex() else plain).reshape(-1)


def unflat(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if like.is_complex():
        return torch.view_as_complex(vector.view(*like.shape, 2))
    return vector.view(like.shape)


def per_real(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """One value an entry, as one for each real number of a tensor such as `like`."""
    return values.flatten().repeat_interleave(2) if like.is_complex() else values.flatten()


def step_scales(tensor: torch.Tensor, least: float = 0.0) -> torch.Tensor:
    """A natural unit for moving each entry: its own size, so that no step crosses zero.

    With `least`, steps may cross it, and tiny entries count as much as any.
    """
    values = flat(widen(tensor))
    size = values.abs().nan_to_num_(0, 0, 0)
    if size.numel() and size.max() > _ABSORBING:
        size.masked_fill_(masked_entries(values), 0)  # as for minus infinity
    if least:
        return size.clamp_min_(least)
    if size.all():
        return size
    typical = size.masked_fill(masked_entries(values), 0).mean().item()
    return size.masked_fill_(size == 0, typical / 4 or 0.25)


def moved(point: Tensors, direction: Tensors, step: float) -> Tensors:
    """Fresh tensors at `point + step * direction`. A direction is a flat vector for some inputs."""
    return {
        name: torch.add(tensor, unflat(direction[name], tensor), alpha=step).to(tensor.dtype)
        if name in direction
        else tensor.clone()
        for name, tensor in point.items()
    }


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float


UNKNOWN = Estimate(0.0, math.inf)
_STENCIL = (1, -1, 2, -2)


class Differences:
    """Slopes of the scalar <output, cotangent> around one point."""

    def __init__(
        self,
        forward: Forward,
        point: Tensors,
        cotangents: Tensors,
        unit: float,
        centre: Tensors | None = None,  # the outputs at the point, if they are known
    ) -> None:
        self.point = point
        self.forward, self._cotangents = forward, cotangents
        outputs = centre or self._outputs_at({}, 0)
        require_outputs(outputs, cotangents)
        self.unit = max([unit, *(roundoff(outputs[name].dtype) for name in cotangents)])
        self._centre = self._join(outputs).clone()
        self._sizes = [outputs[k].numel() * (1 + outputs[k].is_complex()) for k in cotangents]
        # Reused: for large tensors, fresh memory costs more than the arithmetic.
        self._changes = [torch.empty_like(self._centre) for _ in _STENCIL]
        self._weights = self._join({k: v.to(widen(outputs[k])) for k, v in cotangents.items()})
        terms = torch.mul(self._weights, self._centre, out=self._changes[0])
        self._noise = self.unit * torch.linalg.vector_norm(terms).item()
        # Balances truncation against rounding.
        self.step = 2.0 ** round(math.log2(self.unit) / 3 + 0.7)

    def is_only_rounding(self, estimate: Estimate, step: float) -> bool:
        """Whether the outputs' own rounding explains the error, so that no kink was crossed."""
        return estimate.error * step <= 32 * self._noise

    def _outputs_at(self, direction: Tensors, step: float) -> Tensors:
        return self.forward(moved(self.point, direction, step))

    def _join(self, outputs: Tensors) -> torch.Tensor:
        vectors = [flat(widen(outputs[name])) for name in self._cotangents]
        if len(vectors) == 1:
            return vectors[0]
        return torch.cat([each.to(vectors[0].device) for each in vectors])

    def change(
        self, direction: Tensors, step: float, out: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """How each output entry moves. None where the function refuses, or changes shape."""
        try:
            outputs = self._outputs_at(direction, step)
            require_outputs(outputs, self._cotangents)
        except Raised:  # the step left the kernel's domain
            return None
        return torch.sub(self._join(outputs), self._centre, out=out)

    def quotient(self, direction: Tensors, step: float) -> float:
        """One central difference, with no estimate of its error."""
        ahead, behind = (self.change(direction, way * step) for way in (1, -1))
        if ahead is None or behind is None:
            return 0.0
        return torch.dot(ahead.sub_(behind), self._weights).nan_to_num(0, 0, 0).item() / (2 * step)

    def slope(
        self, direction: Tensors, step: float, output_noise: Tensors | None = None
    ) -> Estimate:
        """Richardson extrapolation from two central differences.

        The third and fourth differences bound the truncation, measure the kernel's real noise,
        and are large at a kink or a jump. They add as independent errors, unless `output_noise`,
        each output's rounding, is given: then they add up in full.
        """
        for times, buffer in zip(_STENCIL, self._changes, strict=True):
            if self.change(direction, step * times, buffer) is None:
                return UNKNOWN
        near, near_back, far, far_back = self._changes
        noises = []
        if output_noise is not None:
            each = (self._join(output_noise).abs() + self.unit * self._centre.abs()) * self._weights
            # An entry that did not move may be stuck in its rounding, but not many of them.
            noises.append(each.abs_().where((far != 0) | (far_back != 0), 0).sum() + each.max())
        # Each pair becomes its sum and its difference, in place.
        first = torch.add(near.add_(near_back), near_back, alpha=-2, out=near_back)
        third = torch.add(far.add_(far_back), far_back, alpha=-2, out=far_back)
        third.sub_(first, alpha=2).mul_(self._weights)
        fourth = far.sub_(near, alpha=4).mul_(self._weights)
        sums = [torch.dot(first, self._weights), third.sum(), fourth.sum()]
        order = 2 if output_noise is None else 1
        sums += [torch.linalg.vector_norm(each, order) for each in (third, fourth)]
        totals = torch.stack(sums + noises).tolist()
        linear, third_sum, fourth_sum, third_norm, fourth_norm, *noise = totals
        error = max(third_norm, abs(third_sum)) / 4 + max(fourth_norm, abs(fourth_sum)) / 2
        error += 2 * (noise[0] if noise else self._noise)
        found = Estimate((linear / 2 - third_sum / 12) / step, error / step)
        return found if math.isfinite(found.value + found.error) else UNKNOWN

    def real_roundoff(self, direction: Tensors, shows_half: bool = True) -> float:
        """The precision that the function has, which may be less than its dtype's.

        Rounding to a narrower type shows as small steps disagreeing with larger, consistent ones.
        So does a strong curvature. Unless it `shows_half` precision, small steps must be lost.
        """

        def quotient(exponent: int) -> torch.Tensor | None:
            ahead, behind = (self.change(direction, sign * 2.0**exponent) for sign in (1, -1))
            return None if ahead is None or behind is None else (ahead - behind) / 2.0**exponent

        unit = self.unit
        for narrow, fine, coarse in ((torch.float32, -28, -13), (torch.bfloat16, -14, -4)):
            if 2.0**fine < 64 * self.unit:
                continue
            small, middle = quotient(fine), quotient(coarse)
            if small is None or middle is None:
                continue
            if small.any() and torch.allclose(small, middle, 1e-3, 0) and not shows_half:
                break  # every entry resolves the shortest step
            if (large := quotient(coarse + 1)) is None:
                continue
            # One output may pass through a narrower dtype than another.
            vectors = (each.split(self._sizes) for each in (small, middle, large, self._centre))
            must_vanish = narrow.itemsize == 2 and not shows_half
            for at_small, at_middle, at_large, centre in zip(*vectors, strict=True):
                if self._loses_steps(at_small, at_middle, at_large, centre, 2.0**fine, must_vanish):
                    unit = roundoff(narrow)
        return unit

    def _loses_steps(
        self,
        small: torch.Tensor,
        middle: torch.Tensor,
        large: torch.Tensor,
        centre: torch.Tensor,
        step: float,
        must_vanish: bool,
    ) -> bool:
        """Return whether one output's quotients at the small `step` are spoilt by rounding."""
        places = ((large != 0) & large.isfinite()).nonzero().flatten()
        places = places[:: len(places) // 2**16 | 1]  # a median needs no more
        if not len(places) or (must_vanish and small[places].abs().nanmedian()):
            return False
        size, lost, drift, level = (
            each[places].abs().nanmedian().item()
            for each in (large, small - middle, middle - large, centre)
        )
        # At a jump, not even the larger steps agree.
        return (
            lost > max(1e-3 * size, 4 * drift, 64 * self.unit * level / step) and drift < size / 2
        )
