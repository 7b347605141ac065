"""The domains of the three convolution operators."""

from typing import Any

import numpy as np

from conformance import Contract, Draw, Floats, Operator
from conformance.dtypes import REAL
from reference_impls.convolution import functions, oracles
from reference_impls.convolution.oracles import both, count_windows, covered

COVER_ALL = [False, True, (True, False), (False, True)]


def _filter(draw: Draw) -> tuple[int, tuple[int, int, int, int], int, dict[str, Any]]:
    """Batch, weight shape, groups and steps. The plain axes differ in every parameter."""
    groups = draw.option("groups", [1, 2, 3])
    batch = draw.extent("batch", 2)
    shape = (
        groups * draw.extent("out channels per group", 4),
        draw.extent("in channels per group", 3),
        draw.extent("kernel height", 3, low=1),
        draw.extent("kernel width", 2, low=1),
    )
    steps = {
        "stride": draw.option("stride", [(2, 3), 1, 2, (1, 2), (4, 5)]),
        "padding": draw.option("padding", [(1, 0), 0, 1, (0, 2), (4, 3)]),
        "dilation": draw.option("dilation", [(1, 2), 1, 2, (3, 1)]),
    }
    return batch, shape, groups, steps


def _image_size(draw: Draw, kernel: tuple[int, ...], steps: dict[str, Any]) -> list[int]:
    """Large enough for one window. The plain size leaves a partial window on both axes."""
    drawn = draw.extent("height", 6), draw.extent("width", 7)
    least = covered((1, 1), kernel, **steps)
    fits = {"at least one window": np.maximum(drawn, least), "as drawn": both(drawn)}
    fits["one short of a window"] = np.maximum(least - 1, 0)
    return draw.option("image", fits).tolist()


def _bias(draw: Draw, channels: int) -> Floats | None:
    return draw.option("bias", {"given": Floats((channels,)), "None": None})


def conv2d_domain(draw: Draw) -> dict[str, Any]:
    batch, shape, groups, steps = _filter(draw)
    return {
        "x": Floats((batch, groups * shape[1], *_image_size(draw, shape[2:], steps))),
        "weight": Floats(shape),
        "bias": _bias(draw, shape[0]),
        **steps,
        "groups": groups,
        "cover_all": draw.option("cover_all", COVER_ALL),
    }


def conv2d_refuses(
    x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, cover_all: Any, **_: Any
) -> bool:
    size = count_windows(x.shape[2:], weight.shape[2:], stride, padding, dilation, cover_all)
    return bool(size.min() <= 0)


def _mismatched(x_size: Any, y_size: Any, kernel: Any, **steps: Any) -> bool:
    distance = np.abs(both(x_size) - covered(y_size, kernel, **steps))
    return bool(min(y_size) <= 0 or (distance >= both(steps["stride"])).any())


def _deconv2d_domain(draw: Draw) -> dict[str, Any]:
    batch, shape, groups, steps = _filter(draw)
    size = draw.extent("height", 3), draw.extent("width", 2)
    exact, slack = covered(size, shape[2:], **steps), both(steps["stride"]) - 1
    sizes = {
        "the default": exact,
        "the largest": exact + slack,
        "the smallest": exact - slack,
        "short in height only": exact - slack * (1, 0),
        "short and wide": exact + slack * (-1, 1),
        "tall and narrow": exact + slack * (1, -1),
        "too tall": exact + slack + (1, 0),
        "too narrow": exact - slack - (0, 1),
    }
    requests = {"None": None} | {label: tuple(each.tolist()) for label, each in sizes.items()}
    return {
        "y": Floats((batch, shape[0], *size)),
        "weight": Floats(shape),
        "bias": _bias(draw, groups * shape[1]),
        **steps,
        "groups": groups,
        "output_size": draw.option("output_size", requests),
    }


def _deconv2d_refuses(
    y: Any, weight: Any, bias: Any, groups: int, output_size: Any, **steps: Any
) -> bool:
    size = oracles.deconv2d_size(y, weight, output_size, **steps)
    return bool(size.min() <= 0) or _mismatched(size, y.shape[2:], weight.shape[2:], **steps)


def _grad_weight_domain(draw: Draw) -> dict[str, Any]:
    batch, shape, groups, steps = _filter(draw)
    size = _image_size(draw, shape[2:], steps)
    windows = {
        f"as with cover_all={cover}": count_windows(size, shape[2:], cover_all=cover, **steps)
        for cover in COVER_ALL
    }
    windows["too large"] = windows["as with cover_all=True"] + 1
    y_size = np.maximum(draw.option("size of y", windows), 0).tolist()
    return {
        "x": Floats((batch, groups * shape[1], *size)),
        "y": Floats((batch, shape[0], *y_size)),
        "weight_shape": shape,
        **steps,
        "groups": groups,
    }


def _grad_weight_refuses(x: Any, y: Any, weight_shape: Any, groups: int, **steps: Any) -> bool:
    return _mismatched(x.shape[2:], y.shape[2:], weight_shape[2:], **steps)


_PHI = "Φ = Σ y[b,o,i,j]·W[o,c,u,v]·x[b, c₀(o)+c, i·s+u·d-p, j·s+v·d-p]"
_SHARED: dict[str, Any] = {"dtypes": REAL, "order": 2, "family": "convolution"}

OPERATORS = [
    Operator(
        "conv2d",
        functions.conv2d,
        domain=conv2d_domain,
        framework=oracles.conv2d_framework,
        analytic=oracles.conv2d_analytic,
        contract=Contract(refuses=conv2d_refuses),
        formula=f"y = ∂Φ/∂y + bias; dx = deconv2d(g, W); dW = grad_weight(x, g); {_PHI}",
        **_SHARED,
    ),
    Operator(
        "deconv2d",
        functions.deconv2d,
        domain=_deconv2d_domain,
        framework=oracles.deconv2d_framework,
        analytic=oracles.deconv2d_analytic,
        contract=Contract(refuses=_deconv2d_refuses),
        formula=f"x = ∂Φ/∂x + bias; dy = conv2d(g, W); dW = grad_weight(g, y); {_PHI}",
        **_SHARED,
    ),
    Operator(
        "conv2d_grad_weight",
        functions.conv2d_grad_weight,
        domain=_grad_weight_domain,
        framework=oracles.grad_weight_framework,
        analytic=oracles.grad_weight_analytic,
        contract=Contract(refuses=_grad_weight_refuses),
        formula=f"W = ∂Φ/∂W; dx = deconv2d(y, g); dy = conv2d(x, g); {_PHI}",
        **_SHARED,
    ),
]
