"""This module recognises structure in an example's values, which generated values then keep.

Each kind of structure has a transform, which maps freely drawn values to values of that kind.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations

import torch

from conformance.declaration.draw import OutsideDomain
from conformance.declaration.specs import Floats, Mask
from conformance.dtypes import roundoff, widen
from conformance.generator.floats import masked_entries
from conformance.generator.sampling import Constraint
from conformance.trees import Tensors

Transform = Callable[[torch.Tensor], torch.Tensor]

_MOST_INSPECTED = 2**22  # elements; of a larger example, only the first rows are looked at
_ROW_DIVISOR = 8  # by which the rows of such an example are cut, until it is small enough
_LARGEST_ORTHOGONAL = 512  # the test multiplies two matrices of this size
_ODDS_AGAINST_CHANCE = 100  # an example counts as sorted if luck would sort it less often
_LARGEST_SIGN = 8  # a larger drawn value is not turned into a sign
# A rotation table may hold each angle twice along its last axis, in one of these ways.
_ANGLE_REPEATS: tuple[Transform, ...] = (
    lambda angles: angles[..., : angles.shape[-1] // 2].tile(2),
    lambda angles: angles[..., ::2].repeat_interleave(2, -1),
)


def _inspected(example: torch.Tensor) -> torch.Tensor:
    """Return the example's values on the CPU in double precision, or its first rows if large."""
    values = example.detach()
    while values.ndim > 1 and values.numel() > _MOST_INSPECTED and len(values) > _ROW_DIVISOR:
        values = values[: len(values) // _ROW_DIVISOR]
    return widen(values.cpu())


def _tolerance(example: torch.Tensor) -> float:
    """Return by how much rounding may have made the example miss its structure."""
    return max(1e-5, 4 * roundoff(example.dtype))


def infer_floats(example: torch.Tensor, constant: bool, is_alone: bool = False) -> Floats:
    """Return a spec for values with the structure, or else with the signs, of the example's.

    `is_alone` says that the call has no other floating tensor, so this one is no scale or rate.
    """
    spec = partial(Floats, example=example, constant=constant)
    values, tolerance = _inspected(example), _tolerance(example)
    is_number = values.numel() == 1 and values.isfinite().all()
    if not values.numel() or (is_number and (is_alone or values.real <= 0)):
        return spec()  # one number does not show a domain
    if triangular := _triangular(values):
        return spec(transform=triangular)
    masking = None if values.is_complex() else _masking(values)
    if masking and not values[~masked_entries(values)].any():
        return spec(transform=masking)
    if not values.isfinite().all():
        return spec(pinned=True)
    if _is_symmetric(values, tolerance):
        is_definite = not torch.linalg.cholesky_ex(values).info.any()
        return spec(symmetric=True, transform=_make_definite if is_definite else None)
    if values.is_complex():
        return spec()
    if _is_orthogonal(values, tolerance):
        make = partial(_make_orthogonal, is_rotation=bool((torch.linalg.det(values) > 0).all()))
        return spec(transform=Constraint(make, make), zeros=False)
    if normalisation := _normalisation(values, tolerance):
        transform, low = normalisation
        return spec(transform=transform, low=low, zeros=False)
    if masking:  # such as a position bias with a mask in it
        return spec(transform=masking)
    least, most = values.min().item(), values.max().item()
    if constant and least < most and ((values == 0) | (values == 1)).all():
        return spec(transform=lambda drawn: (drawn > 0.5).to(drawn.dtype))
    if constant and least < most and (values.abs() == 1).all():
        # Large values are kept, since the example's may be labels, or just some factor.
        return spec(transform=lambda drawn: drawn.where(drawn.abs() > _LARGEST_SIGN, _signs(drawn)))
    if constant:  # an input that takes a gradient is tried in any order
        spec = partial(spec, transform=_strict_order(values))
    if least >= 0 and most > 0:
        is_fraction = most <= 1 and least < most
        return spec(low=0.0, high=1.0 if is_fraction else None, zeros=least == 0)
    if most <= 0 and least < 0:
        return spec(high=0.0, zeros=most == 0)
    return spec()


def infer_mask(example: torch.Tensor) -> Mask:
    return Mask(example=example, transform=_triangular(example))


def is_additive_mask(example: torch.Tensor) -> bool:
    """Return whether a tensor holds only zeros and masked entries, and some of the latter."""
    if example.is_complex():
        return False
    values = _inspected(example)
    return bool(((values == 0) | masked_entries(values)).all() and values.any())


def _masking(example: torch.Tensor) -> Transform | None:
    """Return what makes other additive masks like this one, if it has masked entries."""
    masked = masked_entries(example)
    if not (example.ndim and masked.any()):
        return None
    is_causal = _is_square(example) and bool((masked | ~torch.ones_like(masked).triu(1)).all())
    filler, has_bias = example[masked].max().item(), bool(example[~masked].any())
    return Constraint(partial(_make_mask, filler, has_bias, is_causal), partial(_refill, filler))


def _make_mask(filler: float, has_bias: bool, is_causal: bool, drawn: torch.Tensor) -> torch.Tensor:
    """Return a mask that leaves some entry of every row open."""
    if not drawn.ndim:
        raise OutsideDomain
    masked = drawn < drawn.mean(-1, keepdim=True).minimum(drawn.amax(-1, keepdim=True))
    if is_causal and drawn.ndim > 1:
        masked = masked.tril(-1) | torch.ones_like(masked).triu(1)
    return (drawn if has_bias else torch.zeros_like(drawn)).masked_fill(masked, filler)


def _refill(filler: float, values: torch.Tensor) -> torch.Tensor:
    """Return the mask with its masked entries constant, since rounding swamps a step in them."""
    return values.masked_fill(masked_entries(values.detach()), filler)


def _signs(values: torch.Tensor) -> torch.Tensor:
    """Return -1 for each negative entry, and 1 for any other."""
    return torch.ones_like(values).masked_fill(values < 0, -1)


def _strict_order(values: torch.Tensor) -> Transform | None:
    """Return what sorts other values, if these strictly rise or fall as times or knots do."""
    length = values.shape[-1] if values.ndim else 1
    log_orderings = values.numel() // length * math.lgamma(length + 1)  # length! for each row
    if log_orderings < math.log(_ODDS_AGAINST_CHANCE):
        return None
    steps = values.diff()
    is_falling = bool((steps < 0).all())
    return partial(_make_sorted, is_falling) if is_falling or (steps > 0).all() else None


def _make_sorted(is_falling: bool, values: torch.Tensor) -> torch.Tensor:
    ordered = values.sort(descending=is_falling).values
    if not ordered.diff().all():
        raise OutsideDomain
    return ordered


def _normalisation(values: torch.Tensor, tolerance: float) -> tuple[Transform, float | None] | None:
    """Return what normalises other values as these are, and the lower bound of what it takes."""

    def is_one(totals: torch.Tensor, tolerance: float = tolerance) -> bool:
        return bool(((totals - 1).abs() <= tolerance).all())

    def along(normalise: Callable[..., torch.Tensor], dim: int) -> Constraint:
        return Constraint(partial(normalise, dim=dim), partial(normalise, dim=dim))

    is_uniform = values.min() == values.max()
    for dim in range(-1, -values.ndim - 1, -1):
        if values.shape[dim] < 2 or (is_uniform and not is_one(values.sum(dim))):
            continue
        if values.min() >= 0 and is_one(values.sum(dim)):
            is_one_hot = values.amax(dim).min() == 1
            return partial(_make_one_hot, dim) if is_one_hot else along(_sum_to_one, dim), 0.0
        if is_one(values.exp().sum(dim), 4 * tolerance):
            return along(torch.log_softmax, dim), None
        if is_one(values.norm(dim=dim)):
            return along(torch.nn.functional.normalize, dim), None
    return None


def _sum_to_one(values: torch.Tensor, dim: int) -> torch.Tensor:
    return values / values.sum(dim, keepdim=True)


def _make_one_hot(dim: int, values: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(values).scatter_(dim, values.argmax(dim, keepdim=True), 1)


def _is_square(values: torch.Tensor) -> bool:
    return values.ndim >= 2 and values.shape[-1] == values.shape[-2] >= 2


def _identity_like(values: torch.Tensor) -> torch.Tensor:
    return torch.eye(values.shape[-1], dtype=values.dtype, device=values.device)


def _is_symmetric(values: torch.Tensor, tolerance: float) -> bool:
    if not _is_square(values) or (values == values.flatten()[0]).all():
        return False
    return bool((values - values.mH).abs().max() <= tolerance * values.abs().max())


def _make_definite(values: torch.Tensor) -> torch.Tensor:
    """Return a Gram matrix, with enough added to its diagonal to be well conditioned."""
    gram = values @ values.mH / max(values.shape[-1], 1)
    shift = gram.abs().amax((-2, -1), keepdim=True) / 4 + 1e-3
    return gram + shift * _identity_like(values)


def _is_orthogonal(values: torch.Tensor, tolerance: float) -> bool:
    if not _is_square(values) or values.shape[-1] > _LARGEST_ORTHOGONAL:
        return False
    return bool((values @ values.mT - _identity_like(values)).abs().max() <= 4 * tolerance)


def _make_orthogonal(values: torch.Tensor, is_rotation: bool) -> torch.Tensor:
    vectors, triangle = torch.linalg.qr(values)
    # With these signs, a matrix that is orthogonal already stays as it is.
    vectors = vectors * _signs(triangle.diagonal(dim1=-2, dim2=-1))[..., None, :]
    if not is_rotation:
        return vectors
    signs = torch.linalg.det(vectors).detach().sign()[..., None, None]
    return torch.cat([vectors[..., :1] * signs, vectors[..., 1:]], -1)


def _triangular(example: torch.Tensor) -> Transform | None:
    """Return what keeps a triangle of one value, as a causal mask or a Cholesky factor has."""
    if not _is_square(example) or example.shape[-1] < 3:
        return None
    for triangle in (partial(torch.triu, diagonal=1), partial(torch.tril, diagonal=-1)):
        inside = triangle(torch.ones_like(example, dtype=torch.bool))
        filled, rest = example[inside], example[~inside]
        if (filled == filled[0]).all() and not (rest == filled[0]).any():
            fill = partial(_fill_triangle, triangle, filled[0].item())
            rest_value = rest[0].item() if (rest == rest[0]).all() else None
            return Constraint(partial(_make_triangular, fill, rest_value), fill)
    return None


def _make_triangular(
    fill: Transform, rest_value: complex | None, values: torch.Tensor
) -> torch.Tensor:
    if rest_value is not None:
        return fill(torch.full_like(values, rest_value))
    # A dominant diagonal keeps a triangular system well conditioned.
    diagonal = values.diagonal(dim1=-2, dim2=-1)
    return fill(values / values.shape[-1] ** 0.5 + torch.diag_embed(2 * diagonal.abs() + 1))


def _fill_triangle(triangle: Transform, filler: complex, values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(triangle(torch.ones_like(values, dtype=torch.bool)), filler)


def rotation_tables(examples: Tensors) -> dict[str, Transform]:
    """Return by name a transform for each tensor that is one of a pair of cosines and sines."""
    transforms: dict[str, Transform] = {}
    for (first, cosines), (second, sines) in combinations(examples.items(), 2):
        if not _lie_on_circle(cosines, sines):
            continue
        repeats = _ANGLE_REPEATS if cosines.shape[-1] % 2 == 0 else ()
        repeat = next((way for way in repeats if torch.equal(way(cosines), cosines)), None)
        # Sines that do not repeat as the cosines do have signs in them, which would be lost.
        if repeat is None or torch.equal(repeat(sines), sines):
            transforms[first] = partial(_make_table, torch.cos, repeat)
            transforms[second] = partial(_make_table, torch.sin, repeat)
    return transforms


def _lie_on_circle(cosines: torch.Tensor, sines: torch.Tensor) -> bool:
    if cosines.shape != sines.shape or cosines.numel() < 2 or cosines.is_complex():
        return False
    x, y = _inspected(cosines), _inspected(sines)
    is_binary = not (x * y).any()  # as a mask and its complement are
    return not is_binary and bool((x**2 + y.abs() ** 2 - 1).abs().max() <= _tolerance(cosines))


def _make_table(wave: Transform, repeat: Transform | None, like: torch.Tensor) -> torch.Tensor:
    """Return a table whose angles depend on its shape alone, so that its partner has them too."""
    if repeat and (not like.ndim or like.shape[-1] % 2):
        raise OutsideDomain
    generator = torch.Generator().manual_seed(0)
    fractions = torch.rand(like.shape, dtype=torch.float64, generator=generator, device="cpu")
    angles = 7 * fractions  # up to a little over one turn
    return wave(repeat(angles) if repeat else angles).to(like.device)
