"""Rules written in JAX, each built with and without one mistake."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch.nn.functional as F
from jax.experimental import pallas as pl


def rms_norm(is_faulty):
    """`custom_vjp` over a pytree. The fault sums the weight's gradient over the first axis only."""

    def forward(parameters, x):
        scale = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * scale * parameters["weight"], (parameters["weight"], x * scale, scale)

    def backward(saved, g):
        weight, unit, scale = saved
        inner, rows = g * weight, (g * unit).reshape(-1, g.shape[-1])
        dweight = rows[: len(g)].sum(0) if is_faulty else rows.sum(0)
        return {"weight": dweight}, scale * (inner - unit * (inner * unit).mean(-1, keepdims=True))

    norm = jax.custom_vjp(lambda parameters, x: forward(parameters, x)[0])
    norm.defvjp(forward, backward)
    return norm


def softplus(is_faulty):
    """`custom_jvp`. The fault divides one overflowing exponential by another."""

    @jax.custom_jvp
    def softplus(x):
        return jnp.logaddexp(x, 0)

    @softplus.defjvp
    def slope(primals, tangents):
        (x,), (t,) = primals, tangents
        return softplus(x), t * (jnp.exp(x) / (1 + jnp.exp(x)) if is_faulty else jax.nn.sigmoid(x))

    return softplus


def pallas_square(is_faulty, block=32):
    """A Pallas kernel, interpreted. The fault rounds the backward's grid down."""

    def launch(kernel, programs, *arrays):
        spec = pl.BlockSpec((block,), lambda program: (program,))
        flat = [each.ravel() for each in arrays]
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(flat[0].shape, flat[0].dtype),
            grid=(programs,),
            in_specs=[spec] * len(flat),
            out_specs=spec,
            interpret=True,
        )(*flat).reshape(arrays[0].shape)

    def forward_kernel(x, out):
        out[...] = x[...] * x[...]

    def backward_kernel(x, g, dx):
        dx[...] = 2 * x[...] * g[...]

    @jax.custom_vjp
    def square(x):
        return launch(forward_kernel, pl.cdiv(x.size, block), x)

    def backward(x, g):
        programs = max(x.size // block, 1) if is_faulty else pl.cdiv(x.size, block)
        return (launch(backward_kernel, programs, x, g),)

    square.defvjp(lambda x: (square(x), x), backward)
    return square


def normal(*shape, dtype=jnp.float32):
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


@dataclass(frozen=True)
class Rule:
    build: Any
    example: Any
    reference: Any = None


RULES = [
    Rule(
        rms_norm,
        lambda: ({"weight": normal(16)}, normal(4, 16)),
        lambda parameters, x: F.rms_norm(x, x.shape[-1:], parameters["weight"], 1e-5),
    ),
    Rule(softplus, lambda: (normal(4, 16, dtype=jnp.bfloat16),), jax.nn.softplus),
    Rule(pallas_square, lambda: (normal(4, 16),)),
]
