"""The domain and the oracles of the four couplings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import REAL
from reference_impls.analytic import Array, Derivation
from reference_impls.couplings import functions
from reference_impls.couplings.adapters import cannot_split, draw_channels
from reference_impls.couplings.probes import Probe


def _modules(draw: Draw, channels: int, affine: bool) -> tuple[Probe, Probe | None]:
    gains = {"near 1": 1.0, "small": 1 / 16, "large": 4.0, "negative": -1.0}
    gain = draw.option("s", gains) if affine else None
    probe = partial(Probe, channels, gain, dropout=draw.option("dropout", [False, True]))

    def frozen() -> Probe:
        return probe().requires_grad_(False)

    pairs: dict[str, Callable[[], Any]] = {
        "alike": lambda: (probe(), probe()),
        "F has fewer parameters": lambda: (probe(bias=False), probe()),
        "G has fewer parameters": lambda: (probe(), probe(bias=False)),
        "F has no parameters": lambda: (probe(weights=False), probe()),
        "G has no parameters": lambda: (probe(), probe(weights=False)),
        "no parameters": lambda: (probe(weights=False), probe(weights=False)),
        "F is frozen": lambda: (frozen(), probe()),
        "G is frozen": lambda: (probe(), frozen()),
        "F is G": lambda: (probe(),) * 2,
        # Finite differences would move the copy along with F, which no gradient accounts for.
        "G is a copy of a frozen F": lambda: (frozen(), None),
    }
    return draw.option("modules", pairs)()


def _domain(draw: Draw, affine: bool) -> dict[str, Any]:
    shape, half = draw_channels(draw)
    f, g_net = _modules(draw, half, affine)
    return {
        "input": Floats(shape),
        "f": f,
        "g_net": g_net,
        "mode": draw.option("mode", ["staged", "whole"]),
        "keep_input": draw.option("keep_input", [False, True]),
    }


def _coefficients(module: Any, half: Tensor) -> tuple[Any, Tensor]:
    answer = module(half)
    return answer if isinstance(answer, tuple) else (1, answer)


def forward_framework(input: Tensor, f: Any, g_net: Any = None, **_: Any) -> Tensor:
    """The coupling under plain autograd, which keeps every activation."""
    x1, x2 = input.tensor_split(2, 1)
    s, t = _coefficients(f, x2)
    y1 = s * x1 + t
    s, t = _coefficients(f if g_net is None else g_net, y1)
    return torch.cat((y1, s * x2 + t), 1)


def inverse_framework(input: Tensor, f: Any, g_net: Any = None, **_: Any) -> Tensor:
    y1, y2 = input.tensor_split(2, 1)
    s, t = _coefficients(f if g_net is None else g_net, y1)
    x2 = (y2 - t) / s
    s, t = _coefficients(f, x2)
    return torch.cat(((y1 - t) / s, x2), 1)


def _gradients(first: Array, second: Array, by_f: Any, by_g: Any, g_net: Any) -> dict[str, Any]:
    grads = {"input": np.concatenate((first, second), 1), "f": by_f}
    return grads if g_net is None else grads | {"g_net": by_g}


def _forward_analytic(input: Array, f: Probe, g_net: Probe | None, **_: Any) -> Derivation:
    x1, x2 = np.split(input, 2, 1)
    s_f, t_f, through_f = f.analytic(x2)
    y1 = s_f * x1 + t_f
    s_g, t_g, through_g = (g_net or f).analytic(y1)

    def pullback(g: Array) -> dict[str, Any]:
        g1, g2 = np.split(g, 2, 1)
        via_g, by_g = through_g(g2 * x2, g2)
        h = g1 + via_g
        via_f, by_f = through_f(h * x1, h)
        return _gradients(s_f * h, s_g * g2 + via_f, by_f, by_g, g_net)

    return np.concatenate((y1, s_g * x2 + t_g), 1), pullback


def _inverse_analytic(input: Array, f: Probe, g_net: Probe | None, **_: Any) -> Derivation:
    y1, y2 = np.split(input, 2, 1)
    s_g, t_g, through_g = (g_net or f).analytic(y1)
    x2 = (y2 - t_g) / s_g
    s_f, t_f, through_f = f.analytic(x2)
    x1 = (y1 - t_f) / s_f

    def pullback(g: Array) -> dict[str, Any]:
        g1, g2 = np.split(g, 2, 1)
        p = g1 / s_f
        via_f, by_f = through_f(-p * x1, -p)
        q = (g2 + via_f) / s_g
        via_g, by_g = through_g(-q * x2, -q)
        return _gradients(p + via_g, q, by_f, by_g, g_net)

    return np.concatenate((x1, x2), 1), pullback


def _frees_input(input: Tensor, keep_input: bool, **_: Any) -> bool:
    return not keep_input and input.nbytes == input.untyped_storage().nbytes()


def _declare(
    coupling: Callable[..., Tensor], affine: bool, inverse: bool, formula: str
) -> Operator:
    return Operator(
        coupling.__name__,
        coupling,
        domain=partial(_domain, affine=affine),
        framework=inverse_framework if inverse else forward_framework,
        analytic=_inverse_analytic if inverse else _forward_analytic,
        # Rebuilding the input from a rounded output costs accuracy that plain autograd keeps.
        rounding_model=lambda keep_input, **call: coupling(**call, keep_input=True),
        contract=Contract(
            refuses=lambda input, **_: cannot_split(input),
            frees_input=_frees_input,
        ),
        dtypes=REAL,
        lacks=("jvp", "vmap"),  # it frees its input, and its branches are modules
        formula=formula,
        family="couplings",
    )


OPERATORS = [
    _declare(
        functions.additive_coupling,
        affine=False,
        inverse=False,
        formula="y1 = x1 + F(x2); y2 = x2 + G(y1); dx1 = g1 + G'(g2); dx2 = g2 + F'(dx1)",
    ),
    _declare(
        functions.additive_coupling_inverse,
        affine=False,
        inverse=True,
        formula="x2 = y2 - G(y1); x1 = y1 - F(x2); dy2 = g2 - F'(g1); dy1 = g1 - G'(dy2)",
    ),
    _declare(
        functions.affine_coupling,
        affine=True,
        inverse=False,
        formula="y1 = sF*x1 + tF; y2 = sG*x2 + tG; h = g1 + G'(g2*x2, g2); dx1 = sF*h; "
        "dx2 = sG*g2 + F'(h*x1, h)",
    ),
    _declare(
        functions.affine_coupling_inverse,
        affine=True,
        inverse=True,
        formula="x2 = (y2 - tG)/sG; x1 = (y1 - tF)/sF; p = g1/sF; q = (g2 + F'(-p*x1, -p))/sG; "
        "dy1 = p + G'(-q*x2, -q); dy2 = q",
    ),
]
