"""rope: the rotary position embedding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance import Draw, Floats
from reference_impls.analytic import Array, Derivation
from reference_impls.common import wide
from reference_impls.transformable import transformable
from reference_impls.transformer.family import declare


def _pair_members(table: Tensor, width: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The entries for the first and for the second member of each pair."""
    if table.shape[-1] != width:
        return table, table
    if interleaved:
        return table[..., 0::2], table[..., 1::2]
    return table[..., : width // 2], table[..., width // 2 :]


class Rope(torch.autograd.Function):
    """A linear map of each pair. Its backward is the same map, transposed."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool
    ) -> Tensor:
        ctx.interleaved, ctx.transposed = interleaved, transposed
        ctx.save_for_backward(cos, sin)
        source = wide(x)
        y = source.new_empty(x.shape)
        (x1, x2), (y1, y2), (cos1, cos2), (sin1, sin2) = (
            _pair_members(tensor, x.shape[-1], interleaved) for tensor in (source, y, cos, sin)
        )
        above, below = (sin2, -sin1) if transposed else (-sin1, sin2)
        torch.mul(x1, cos1, out=y1).addcmul_(x2, above)
        torch.mul(x2, cos2, out=y2).addcmul_(x1, below)
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_x = Rope.apply(grad, *ctx.saved_tensors, ctx.interleaved, not ctx.transposed)
        return d_x, None, None, None, None


@transformable
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate pairs along the last axis: entry i with i + width/2, or neighbours if interleaved.

    The tables broadcast against `x`, and hold one column per entry or one per pair.
    """
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"the last extent of x must be even, got shape {tuple(x.shape)}")
    for name, table in {"cos": cos, "sin": sin}.items():
        if table.requires_grad:
            raise ValueError(f"{name} is a constant table, but it requires a gradient")
        leading = zip(table.shape[-2::-1], x.shape[-2::-1], strict=False)
        if (
            not 0 < table.ndim <= x.ndim
            or table.shape[-1] not in (x.shape[-1], x.shape[-1] // 2)
            or any(extent not in (1, wanted) for extent, wanted in leading)
        ):
            raise ValueError(
                f"{name} has shape {tuple(table.shape)}, which does not broadcast to "
                f"{tuple(x.shape)} with one column per entry or per pair"
            )
    return Rope.apply(x, cos, sin, interleaved, False)


def _repeat_for_pairs(table: Tensor, interleaved: bool) -> Tensor:
    return table.repeat_interleave(2, -1) if interleaved else torch.cat([table, table], -1)


def _framework(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    width = x.shape[-1]
    cos, sin = (
        table if table.shape[-1] == width else _repeat_for_pairs(table, interleaved)
        for table in (cos, sin)
    )
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    return x * cos + turned * sin


def _analytic(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Derivation:
    width = x.shape[-1]
    entry = np.arange(width)
    partner = entry ^ 1 if interleaved else np.roll(entry, width // 2)
    pair = entry // 2 if interleaved else np.minimum(entry, partner)
    cos, sin = (table if table.shape[-1] == width else table[..., pair] for table in (cos, sin))
    signed_sin = np.sign(entry - partner) * sin
    y = x * cos + x[..., partner] * signed_sin
    return y, lambda g: {"x": g * cos + (g * signed_sin)[..., partner]}


def _domain(draw: Draw) -> dict[str, Any]:
    batch = draw.shape("batch", max_rank=3, plain_rank=2)
    positions, width = draw.extent("positions"), draw.extent("width", 8, multiple_of=2)
    interleaved = draw.option("interleaved", [False, True])
    leading = draw.option(
        "tables",
        {
            "shared": (),
            "per sequence": (*batch[:1], *(1 for _ in batch[1:])),
            "per head": batch,
        },
        kind="broadcast",
    )
    per_pair = draw.option("table columns", {"one per entry": False, "one per pair": True})

    def table(values: Tensor) -> Tensor:
        # Kernels may read either member's column, since real tables repeat it.
        if not per_pair:
            values = _repeat_for_pairs(values[..., : width // 2], interleaved)
        return values

    shape = (*leading, positions, width // 2 if per_pair else width)
    return {
        "x": Floats((*batch, positions, width)),
        "cos": Floats(shape, constant=True, transform=lambda angles: table(angles.cos())),
        "sin": Floats(shape, constant=True, transform=lambda angles: table(angles.sin())),
        "interleaved": interleaved,
    }


ROPE = declare(
    "rope",
    rope,
    domain=_domain,
    framework=_framework,
    analytic=_analytic,
    formula="for each pair (1, 2): dx₁ = g₁ * cos + g₂ * sin; dx₂ = g₂ * cos - g₁ * sin",
)
