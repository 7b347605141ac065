"""Directional derivatives by central differences, each with an estimate of its own error.

A gradient or a direction is a flat vector of real numbers, in which a complex entry takes two
positions. `unit` is always a unit roundoff.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from conformance.boundary import Raised
from conformance.dtypes import roundoff, widen
from conformance.execution.function import require_outputs
from conformance.generator.floats import masked_entries
from conformance.trees import Tensors

Forward = Callable[[Tensors], Tensors]  # it may overwrite the tensors that it is given

_ABSORBING = 1e12  # a mask of this size rounds away whatever is added to it, in float64 too
_ZERO_SCALE = 1 / 4  # of the mean entry: how far an entry moves that is zero
_STENCIL = (1, -1, 2, -2)  # in steps
_STEP_OCTAVES = 0.7  # above the cube root of the roundoff, where truncation and rounding balance
_ONLY_ROUNDING = 32  # times the outputs' rounding: an error up to this crossed no kink

# For each narrow dtype, a step that it loses and one that it resolves, as powers of two.
_LOST_AND_RESOLVED_STEPS = ((torch.float32, -28, -13), (torch.bfloat16, -14, -4))
_RESOLVED_ROUNDOFFS = 64  # a relative change below this is lost in the function's own dtype too
_SAME_QUOTIENT = 1e-3  # relative: two quotients that are closer than this agree
_LOST_OVER_CURVATURE = 4  # rounding must part the quotients this much more than curvature does


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as a flat real vector of its own precision."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj().resolve_neg()).reshape(-1)
    return tensor.resolve_neg().reshape(-1)


def as_vector(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as a flat real vector in float64."""
    return flat(widen(tensor))


def unflat(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return a flat real vector in the shape of `like`, and complex if that is."""
    if like.is_complex():
        return torch.view_as_complex(vector.view(*like.shape, 2))
    return vector.view_as(like)


def per_real(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return one value for each entry of `like` as one for each position of its flat vector."""
    return values.flatten().repeat_interleave(2) if like.is_complex() else values.flatten()


def finite_sizes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the absolute values, with zero for those that are not finite."""
    return tensor.abs().nan_to_num_(0, 0, 0)


def is_finite(tensor: torch.Tensor) -> bool:
    # A sum is the quicker test, but it may overflow.
    return math.isfinite(flat(tensor).sum().item()) or bool(tensor.isfinite().all())


def is_double(unit: float) -> bool:
    """Return whether a roundoff is that of float64, or a small multiple of it."""
    return unit < 2.0**-40  # between those of float32 and float64


def step_scales(tensor: torch.Tensor, least: float = 0.0) -> torch.Tensor:
    """Return the scale by which each entry moves: its own size, so that no step crosses zero.

    No scale is below `least`. With it steps may cross zero, and tiny entries count as much as any.
    """
    values = as_vector(tensor)
    sizes = finite_sizes(values)
    if not len(sizes):
        return sizes
    smallest, largest = (bound.item() for bound in sizes.aminmax())
    if largest > _ABSORBING:
        smallest = sizes.masked_fill_(masked_entries(values), 0).min().item()
    if least:
        return sizes.clamp_min_(least)
    if smallest:
        return sizes
    typical = sizes.masked_fill(masked_entries(values), 0).mean().item() if largest else 0.0
    return sizes.masked_fill_(sizes == 0, typical * _ZERO_SCALE or _ZERO_SCALE)


def push(tensor: torch.Tensor, position: int, least: float = 0.0) -> tuple[torch.Tensor, float]:
    """Return the direction that moves one entry alone by its scale, and that scale."""
    direction = step_scales(tensor, least)
    length = direction[position].item()
    direction.zero_()[position] = length
    return direction, length


def moved(point: Tensors, direction: Tensors, step: float) -> Tensors:
    """Return fresh tensors at `point + step * direction`. The direction may leave inputs out."""
    return {
        name: torch.add(tensor, unflat(direction[name], tensor), alpha=step).to(tensor.dtype)
        if name in direction
        else tensor.clone()
        for name, tensor in point.items()
    }


def bisect(count: int, is_in_lower: Callable[[slice, slice], bool]) -> int:
    """Return the position below `count` that is left by always keeping one of two halves."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        if is_in_lower(slice(low, middle), slice(middle, high)):
            high = middle
        else:
            low = middle
    return low


@dataclass(frozen=True)
class Estimate:
    """A slope by finite differences, and a bound on its error."""

    value: float
    error: float

    def farthest_from(self, other: float) -> float:
        """Return the largest distance that the true slope may have from a number."""
        return abs(self.value - other) + self.error


UNKNOWN = Estimate(0.0, math.inf)


class Differences:
    """The finite differences of the scalar <output, cotangent> around one point."""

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
        self.step = 2.0 ** round(math.log2(self.unit) / 3 + _STEP_OCTAVES)
        wide = {name: widen(outputs[name]) for name in cotangents}
        self._centre = self._join(wide).clone()
        self._lengths = [len(flat(output)) for output in wide.values()]
        self._weights = self._join({name: cotangents[name].to(wide[name]) for name in wide})
        # They are reused, since for large tensors fresh memory costs more than the arithmetic.
        self._buffers = [torch.empty_like(self._centre) for _ in _STENCIL]
        terms = torch.mul(self._weights, self._centre, out=self._buffers[0])
        self._rounding = self.unit * torch.linalg.vector_norm(terms).item()

    def is_only_rounding(self, estimate: Estimate, step: float) -> bool:
        """Return whether the outputs' rounding explains the error, so that no kink was crossed."""
        return estimate.error * step <= _ONLY_ROUNDING * self._rounding

    def _outputs_at(self, direction: Tensors, step: float) -> Tensors:
        return self.forward(moved(self.point, direction, step))

    def _join(self, outputs: Tensors) -> torch.Tensor:
        vectors = [as_vector(outputs[name]) for name in self._cotangents]
        if len(vectors) == 1:
            return vectors[0]
        return torch.cat([vector.to(vectors[0].device) for vector in vectors])

    def change(
        self, direction: Tensors, step: float, out: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """Return how each output entry moves, or None if the function raises or changes shape."""
        try:
            outputs = self._outputs_at(direction, step)
            require_outputs(outputs, self._cotangents)
        except Raised:  # the step left the kernel's domain
            return None
        return torch.sub(self._join(outputs), self._centre, out=out)

    def quotients(self, direction: Tensors, step: float) -> torch.Tensor | None:
        """Return each output entry's central difference quotient, or None as `change` does."""
        ahead, behind = self.change(direction, step), self.change(direction, -step)
        if ahead is None or behind is None:
            return None
        return ahead.sub_(behind).div_(2 * step)

    def quotient(self, direction: Tensors, step: float) -> float:
        """Return the slope by one central difference, or zero if there is none."""
        quotients = self.quotients(direction, step)
        if quotients is None:
            return 0.0
        return torch.dot(quotients, self._weights).nan_to_num(0, 0, 0).item()

    def slope(
        self, direction: Tensors, step: float, output_noise: Tensors | None = None
    ) -> Estimate:
        """Return the slope by Richardson extrapolation from two central differences.

        With d(k) the change after k steps of length h:

            first  = d(1) - d(-1)                     which is 2h f' + h^3 f'''/3 + ...
            third  = d(2) - d(-2) - 2 first           which is 2h^3 f''' + ...
            fourth = d(2) + d(-2) - 4 (d(1) + d(-1))  which is h^4 f'''' + ...

        The slope is (first/2 - third/12) / h. The third and fourth differences make the error:
        they bound the truncation, carry the kernel's real noise, and are large at a kink or a jump.
        Output entries add as independent errors. If `output_noise`, each entry's rounding, is
        given, they add up in full.
        """
        for steps, buffer in zip(_STENCIL, self._buffers, strict=True):
            if self.change(direction, step * steps, buffer) is None:
                return UNKNOWN
        near, near_back, far, far_back = self._buffers
        rounding, order = self._rounding, 2
        if output_noise is not None:
            noise = self._join(output_noise).abs() + self.unit * self._centre.abs()
            noise = (noise * self._weights).abs_()
            # An entry that did not move may be stuck in its rounding, but not many of them.
            has_moved = (far != 0) | (far_back != 0)
            rounding, order = (noise.where(has_moved, 0).sum() + noise.max()).item(), 1
        # Each pair becomes its sum and its difference, in place.
        first = torch.add(near.add_(near_back), near_back, alpha=-2, out=near_back)
        third = torch.add(far.add_(far_back), far_back, alpha=-2, out=far_back)
        third.sub_(first, alpha=2).mul_(self._weights)
        fourth = far.sub_(near, alpha=4).mul_(self._weights)
        totals = [torch.dot(first, self._weights), third.sum(), fourth.sum()]
        totals += [torch.linalg.vector_norm(terms, order) for terms in (third, fourth)]
        first_sum, third_sum, fourth_sum, third_norm, fourth_norm = torch.stack(totals).tolist()
        error = max(third_norm, abs(third_sum)) / 4 + max(fourth_norm, abs(fourth_sum)) / 2
        slope = Estimate((first_sum / 2 - third_sum / 12) / step, (error + 2 * rounding) / step)
        return slope if math.isfinite(slope.value + slope.error) else UNKNOWN

    def real_roundoff(self, direction: Tensors, shows_half: bool = True) -> float:
        """Return the roundoff that the function really has, which may be above its dtype's.

        If it rounds to a narrower dtype inside, the quotient of a short step disagrees with those
        of two long ones, which agree with each other. A strong curvature looks alike. So unless
        half precision was seen in the call (`shows_half`), it counts only if short steps vanish.
        """
        unit = self.unit
        for narrow, short_power, long_power in _LOST_AND_RESOLVED_STEPS:
            step = 2.0**short_power
            if step < _RESOLVED_ROUNDOFFS * self.unit:
                continue
            short = self.quotients(direction, step)
            long = self.quotients(direction, 2.0**long_power)
            if short is None or long is None:
                continue
            if not shows_half and short.any() and torch.allclose(short, long, _SAME_QUOTIENT, 0):
                break  # every entry resolves the shortest step
            longer = self.quotients(direction, 2.0 ** (long_power + 1))
            if longer is None:
                continue
            must_vanish = narrow.itemsize == 2 and not shows_half
            # One output may pass through a narrower dtype than another.
            rows = torch.stack([short, long, longer, self._centre])
            for output in rows.split(self._lengths, dim=1):
                if self._loses_step(output, step, must_vanish):
                    unit = roundoff(narrow)
        return unit

    def _loses_step(self, output: torch.Tensor, step: float, must_vanish: bool) -> bool:
        """Return whether rounding spoils an output's quotients at the short `step`.

        Its rows are the quotients at the short, the long and the longer step, and its values.
        """
        places = ((output[2] != 0) & output[2].isfinite()).nonzero().flatten()
        places = places[:: len(places) // 2**16 | 1]  # a median needs no more
        short, long, longer, values = output[:, places]
        if not len(places) or (must_vanish and short.abs().nanmedian()):
            return False
        size, lost, curvature, level = (
            vector.abs().nanmedian().item()
            for vector in (longer, short - long, long - longer, values)
        )
        own_rounding = _RESOLVED_ROUNDOFFS * self.unit * level / (2 * step)
        is_lost = lost > max(_SAME_QUOTIENT * size, _LOST_OVER_CURVATURE * curvature, own_rounding)
        return is_lost and curvature < size / 2  # at a jump, not even the long steps agree
