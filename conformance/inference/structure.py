"""The structure that an example's values have, and generated values must keep."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from conformance.declaration.draw import OutsideDomain
from conformance.declaration.specs import Floats, Mask
from conformance.dtypes import roundoff, widen
from conformance.generator.floats import masked_entries
from conformance.generator.sampling import Constraint

Transform = Callable[[torch.Tensor], torch.Tensor]
_MOST_INSPECTED = 2**22
_ODDS = 100  # against an example that is sorted by chance


def inspected(example: torch.Tensor) -> torch.Tensor:
    values = example.detach()
    while values.ndim > 1 and values.numel() > _MOST_INSPECTED and len(values) > 8:
        values = values[: len(values) // 8]
    return widen(values.cpu())


def infer_floats(example: torch.Tensor, constant: bool, is_alone: bool = False) -> Floats:
    """`is_alone`: the call has no other floating tensor, so this one is no scale or rate."""
    plain = partial(Floats, example=example, constant=constant)
    values = inspected(example)
    if values.numel() < 1 or (
        values.numel() == 1 and values.isfinite().all() and (is_alone or values.real <= 0)
    ):
        return plain()  # one number does not show a domain
    if transform := _triangular(values):
        return plain(transform=transform)
    masking = None if values.is_complex() else _masking(values)
    if masking and not values[~masked_entries(values)].any():
        return plain(transform=masking)
    if not values.isfinite().all():
        return plain(pinned=True)
    tolerance = max(1e-5, 4 * roundoff(example.dtype))
    if _is_symmetric(values, tolerance):
        is_definite = not torch.linalg.cholesky_ex(values).info.any()
        return plain(symmetric=True, transform=_make_definite if is_definite else None)
    if values.is_complex():
        return plain()
    if _is_orthogonal(values, tolerance):
        is_rotation = bool((torch.linalg.det(values) > 0).all())
        make = partial(_orthogonal, is_rotation=is_rotation)
        return plain(transform=Constraint(make, make), zeros=False)
    least, most = values.min().item(), values.max().item()
    for transform, low in _normalisations(values, tolerance):
        return plain(transform=transform, low=low, zeros=False)
    if masking:  # such as a position bias with a mask in it
        return plain(transform=masking)
    if constant and least < most and ((values == 0) | (values == 1)).all():
        return plain(transform=lambda drawn: (drawn > 0.5).to(drawn.dtype))
    if constant and least < most and (values.abs() == 1).all():
        return plain(transform=_mostly_signs)
    if constant and (order := _strict_order(values)):
        plain = partial(plain, transform=order)
    if least >= 0 and most > 0:
        is_share = most <= 1 and least < most
        return plain(low=0.0, high=1.0 if is_share else None, zeros=least == 0)
    if most <= 0 and least < 0:
        return plain(high=0.0, zeros=most == 0)
    return plain()


def infer_mask(example: torch.Tensor) -> Mask:
    return Mask(example=example, transform=_triangular(example))


def _masking(example: torch.Tensor) -> Transform | None:
    """Return what makes other additive masks like this one, if it has masked entries."""
    masked = masked_entries(example)
    if not (example.ndim and masked.any()):
        return None
    is_causal = _is_square(example) and bool((masked | ~torch.ones_like(masked).triu(1)).all())
    filler, has_bias = example[masked].max().item(), bool(example[~masked].any())
    return Constraint(partial(_masked, filler, has_bias, is_causal), partial(_refill, filler))


def _refill(filler: float, values: torch.Tensor) -> torch.Tensor:
    """Return the mask with its masked entries constant. In a row of them, rounding is all."""
    return values.masked_fill(masked_entries(values.detach()), filler)


def _masked(filler: float, has_bias: bool, is_causal: bool, drawn: torch.Tensor) -> torch.Tensor:
    """Return a mask that leaves some entry of every row open."""
    if not drawn.ndim:
        raise OutsideDomain
    masked = drawn < drawn.mean(-1, keepdim=True).minimum(drawn.amax(-1, keepdim=True))
    if is_causal and drawn.ndim > 1:
        masked = masked.tril(-1) | torch.ones_like(masked).triu(1)
    return (drawn if has_bias else torch.zeros_like(drawn)).masked_fill(masked, filler)


def _mostly_signs(values: torch.Tensor) -> torch.Tensor:
    """Signs may be labels, or a factor that could be anything. So large values stay."""
    return values.where(values.abs() > 8, 1 - 2 * (values < 0).to(values.dtype))


def _strict_order(values: torch.Tensor) -> Transform | None:
    """Of times, knots or bin edges. An input that takes a gradient is tried in any order."""
    length = values.shape[-1] if values.ndim else 1
    if values.numel() // length * math.lgamma(length + 1) < math.log(_ODDS):
        return None
    steps = values.diff()
    is_falling = bool((steps < 0).all())
    return partial(_ordered, is_falling=is_falling) if is_falling or (steps > 0).all() else None


def _ordered(values: torch.Tensor, is_falling: bool) -> torch.Tensor:
    ordered = values.sort(descending=is_falling).values
    if not ordered.diff().all():
        raise OutsideDomain
    return ordered


def _is_one(values: torch.Tensor, tolerance: float) -> bool:
    return bool(((values - 1).abs() <= tolerance).all())


def _normalisations(
    values: torch.Tensor, tolerance: float
) -> Iterator[tuple[Transform, float | None]]:
    """Each normalisation that the values have, with the lower bound that it starts from."""
    for dim in range(-1, -values.ndim - 1, -1):
        is_uniform = values.min() == values.max()
        if values.shape[dim] < 2 or (is_uniform and not _is_one(values.sum(dim), tolerance)):
            continue
        if values.min() >= 0 and _is_one(values.sum(dim), tolerance):
            is_one_hot = values.amax(dim).min() == 1
            yield partial(_one_hot, dim=dim) if is_one_hot else _along(_sum_to_one, dim), 0.0
        elif _is_one(values.exp().sum(dim), 4 * tolerance):
            yield _along(torch.log_softmax, dim), None
        elif _is_one(values.norm(dim=dim), tolerance):
            yield _along(torch.nn.functional.normalize, dim), None


def _along(normalise: Callable[..., torch.Tensor], dim: int) -> Constraint:
    return Constraint(partial(normalise, dim=dim), partial(normalise, dim=dim))


def _sum_to_one(values: torch.Tensor, dim: int) -> torch.Tensor:
    return values / values.sum(dim, keepdim=True)


def _one_hot(values: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.zeros_like(values).scatter_(dim, values.argmax(dim, keepdim=True), 1)


def _is_square(values: torch.Tensor) -> bool:
    return values.ndim >= 2 and values.shape[-1] == values.shape[-2] >= 2


def _is_symmetric(values: torch.Tensor, tolerance: float) -> bool:
    if not _is_square(values) or (values == values.flatten()[0]).all():
        return False
    return bool((values - values.mH).abs().max() <= tolerance * values.abs().max())


def _is_orthogonal(values: torch.Tensor, tolerance: float) -> bool:
    if not _is_square(values) or values.shape[-1] > 512:
        return False
    identity = torch.eye(values.shape[-1], dtype=values.dtype, device=values.device)
    return bool((values @ values.mT - identity).abs().max() <= 4 * tolerance)


def _orthogonal(values: torch.Tensor, is_rotation: bool) -> torch.Tensor:
    vectors, triangle = torch.linalg.qr(values)
    vectors = vectors * (1 - 2 * (triangle.diagonal(dim1=-2, dim2=-1) < 0))[..., None, :]
    if not is_rotation:
        return vectors
    signs = torch.linalg.det(vectors).detach().sign()[..., None, None]
    return torch.cat([vectors[..., :1] * signs, vectors[..., 1:]], -1)


def _make_definite(values: torch.Tensor) -> torch.Tensor:
    size = values.shape[-1]
    gram = values @ values.mH / max(size, 1)
    shift = gram.abs().amax((-2, -1), keepdim=True) / 4 + 1e-3
    return gram + shift * torch.eye(size, dtype=values.dtype, device=values.device)


def _triangular(example: torch.Tensor) -> Transform | None:
    """Keeps a triangle that holds one value, as in a causal mask or a Cholesky factor."""
    if not _is_square(example) or example.shape[-1] < 3:
        return None
    for triangle in (partial(torch.triu, diagonal=1), partial(torch.tril, diagonal=-1)):
        inside = triangle(torch.ones_like(example, dtype=torch.bool))
        filler, rest = example[inside], example[~inside]
        is_flat = bool((rest == rest[0]).all())
        if (filler == filler[0]).all() and not (rest == filler[0]).any():
            value, other = filler[0].item(), rest[0].item() if is_flat else None
            return Constraint(
                partial(_make_triangular, triangle, value, other), partial(_fill, triangle, value)
            )
    return None


def _make_triangular(
    triangle: Transform, filler: complex, rest: complex | None, values: torch.Tensor
) -> torch.Tensor:
    if rest is not None:
        values = torch.full_like(values, rest)
    else:
        # A dominant diagonal keeps a triangular system well conditioned.
        diagonal = values.diagonal(dim1=-2, dim2=-1)
        values = values / values.shape[-1] ** 0.5 + torch.diag_embed(2 * diagonal.abs() + 1)
    return _fill(triangle, filler, values)


def _fill(triangle: Transform, filler: complex, values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(triangle(torch.ones_like(values, dtype=torch.bool)), filler)
