"""beta * c + alpha * P for five products P, and the dot product. Half precision sums in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from conformance import Contract, Domain, Draw, Floats, Operator
from reference_impls import analytic
from reference_impls.analytic import Array, Derivation
from reference_impls.common import Scalar, unbroadcast, wide
from reference_impls.transformable import transformable

Bilinear = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Product:
    name: str
    subscripts: str  # in einsum's notation
    value: Bilinear  # from a and b
    da: Bilinear  # from h and b
    db: Bilinear  # from a and h
    keeps_column_major: bool = False

    @property
    def axes(self) -> list[str]:
        """The letters of a, b and the result."""
        return self.subscripts.replace("->", ",").split(",")


def _sum_of_products(a: Tensor, b: Tensor) -> Tensor:
    return a.transpose(0, 1).flatten(1) @ b.flatten(0, 1)


def _matmul_da(h: Tensor, b: Tensor) -> Tensor:
    return h @ b.mH


def _matmul_db(a: Tensor, h: Tensor) -> Tensor:
    return a.mH @ h


MM = Product("addmm", "nk,km->nm", torch.mm, _matmul_da, _matmul_db, keeps_column_major=True)
SUMMED_BMM = Product("addbmm", "Bnk,Bkm->nm", _sum_of_products, _matmul_da, _matmul_db)
BMM = Product("baddbmm", "Bnk,Bkm->Bnm", torch.bmm, _matmul_da, _matmul_db)
MV = Product("addmv", "nk,k->n", torch.mv, lambda h, b: h.outer(b.conj()), _matmul_db)
OUTER = Product(
    "addr", "n,m->nm", torch.outer, lambda h, b: h @ b.conj(), lambda a, h: a.conj() @ h
)


class AddProduct(Function):
    @staticmethod
    def forward(
        ctx: Any, c: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar, product: Product
    ) -> Tensor:
        _check_operands(product, c, a, b)
        ctx.save_for_backward(a, b)
        ctx.beta, ctx.alpha, ctx.product, ctx.c_shape = beta, alpha, product, c.shape
        ctx.column_major = [product.keeps_column_major and _is_column_major(m) for m in (c, a, b)]
        y = product.value(wide(a), wide(b))
        if alpha != 1:
            y.mul_(alpha)
        if beta != 0:  # otherwise c is ignored, even if it holds NaN
            y.add_(c, alpha=beta)
        return y.to(a.dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        a, b = ctx.saved_tensors
        product, wide_g = ctx.product, wide(g)
        needs_c, needs_a, needs_b = ctx.needs_input_grad[:3]
        c_by_column, a_by_column, b_by_column = ctx.column_major
        dc = da = db = None
        if needs_c:
            dc = _scaled(unbroadcast(wide_g, ctx.c_shape), ctx.beta).to(g.dtype)
            dc = dc.mT.contiguous().mT if c_by_column else dc
        # Transposing both factors makes a product come out column-major without a copy.
        if needs_a:
            da = (wide(b).conj() @ wide_g.mT).mT if a_by_column else product.da(wide_g, wide(b))
            da = _scaled(da, ctx.alpha, fresh=True).to(g.dtype)
        if needs_b:
            db = (wide_g.mT @ wide(a).conj()).mT if b_by_column else product.db(wide(a), wide_g)
            db = _scaled(db, ctx.alpha, fresh=True).to(g.dtype)
        return dc, da, db, None, None, None


def _scaled(grad: Tensor, coefficient: Scalar, fresh: bool = False) -> Tensor:
    if coefficient == 1:
        return grad
    return grad.mul_(coefficient.conjugate()) if fresh else grad * coefficient.conjugate()


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.ndim == 2 and matrix.stride() == (1, matrix.shape[0])


def _check_operands(product: Product, c: Tensor, a: Tensor, b: Tensor) -> None:
    if not c.dtype == a.dtype == b.dtype:
        raise TypeError(f"{product.name} needs one dtype, got {c.dtype}, {a.dtype} and {b.dtype}")
    of_a, of_b, of_result = product.axes
    named = list(zip(of_a + of_b, a.shape + b.shape, strict=False))
    extents = dict(named)
    if (a.ndim, b.ndim) != (len(of_a), len(of_b)) or len(set(named)) != len(extents):
        raise ValueError(
            f"{product.name} needs shapes ({', '.join(of_a)}) and ({', '.join(of_b)}), "
            f"got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    shape = tuple(extents[axis] for axis in of_result)
    trailing = zip(c.shape[::-1], shape[::-1], strict=False)
    if c.ndim > len(shape) or any(own not in (1, full) for own, full in trailing):
        raise ValueError(f"c of shape {tuple(c.shape)} does not broadcast to {shape}")


def _forms(product: Product) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """An operator and its in-place variant."""

    @transformable
    def plain(c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
        if isinstance(beta, Tensor) or isinstance(alpha, Tensor):
            raise TypeError("beta and alpha must be Python scalars: a tensor would get no gradient")
        return AddProduct.apply(c, a, b, beta, alpha, product)

    def in_place(c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
        y = plain(c, a, b, beta=beta, alpha=alpha)
        if c.shape != y.shape:
            raise ValueError(f"in place, c must have shape {tuple(y.shape)}, got {tuple(c.shape)}")
        return c.copy_(y)

    plain.__name__ = plain.__qualname__ = product.name
    in_place.__name__ = in_place.__qualname__ = f"{product.name}_"
    return plain, in_place


addmm, addmm_ = _forms(MM)
addbmm, addbmm_ = _forms(SUMMED_BMM)
baddbmm, baddbmm_ = _forms(BMM)
addmv, addmv_ = _forms(MV)
addr, addr_ = _forms(OUTER)


class Dot(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype != b.dtype:
            raise TypeError(f"dot needs one dtype, got {a.dtype} and {b.dtype}")
        ctx.save_for_backward(a, b)
        return torch.dot(wide(a), wide(b)).to(a.dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        a, b = ctx.saved_tensors
        needs_a, needs_b = ctx.needs_input_grad
        return g * b.conj() if needs_a else None, g * a.conj() if needs_b else None


@transformable
def dot(a: Tensor, b: Tensor) -> Tensor:
    return Dot.apply(a, b)


def _analytic(
    product: Product, c: Array, a: Array, b: Array, beta: Scalar = 1, alpha: Scalar = 1
) -> Derivation:
    of_a, of_b, of_result = product.axes
    contract = partial(np.einsum, optimize=True)
    y = alpha * contract(product.subscripts, a, b) + (beta * c if beta != 0 else 0)

    def pullback(g: Array) -> dict[str, Array]:
        h = np.conj(alpha) * g
        return {
            "c": np.conj(beta) * analytic.unbroadcast(g, c.shape),
            "a": contract(f"{of_result},{of_b}->{of_a}", h, b.conj()),
            "b": contract(f"{of_a},{of_result}->{of_b}", a.conj(), h),
        }

    return y, pullback


def _domain(product: Product, draw: Draw) -> dict[str, Any]:
    of_a, of_b, of_result = (tuple(map(draw.extent, axes)) for axes in product.axes)
    beta, alpha = (0.5 - 1.25j, -1.5 + 0.75j) if draw.dtype.is_complex else (0.5, -1.5)
    pairs: dict[str, dict[str, Scalar]] = {
        "unequal": {"beta": beta, "alpha": alpha},
        "the defaults": {},
        "beta 1": {"beta": 1, "alpha": alpha},
        "alpha 1": {"beta": beta, "alpha": 1},
        "beta 0": {"beta": 0, "alpha": alpha},
        "alpha 0": {"beta": beta, "alpha": 0},
        "integers, beta negative": {"beta": -2, "alpha": 3},
        "beta 0, and NaN in c": {"beta": 0, "alpha": alpha},
    }
    coefficients = draw.option("coefficients", pairs)
    poisoned = coefficients is pairs["beta 0, and NaN in c"]
    c = Floats(draw.broadcastable("c", of_result), transform=_all_nan if poisoned else None)
    return {"c": c, "a": Floats(of_a), "b": Floats(of_b), **coefficients}


def _all_nan(c: Tensor) -> Tensor:
    return torch.full_like(c, torch.nan)


def _declare(
    product: Product, plain: Callable[..., Tensor], in_place: Callable[..., Tensor], **rest: Any
) -> Operator:
    twin = getattr(torch, product.name)
    formula = rest.pop("formula")
    return Operator(
        product.name,
        plain,
        family="blas",
        order=2,
        domain=partial(_domain, product),
        framework=lambda c, a, b, beta=1, alpha=1: twin(c, a, b, beta=beta, alpha=alpha),
        analytic=partial(_analytic, product),
        contract=Contract(
            in_place=in_place, column_major=("c", "a", "b") if product.keeps_column_major else ()
        ),
        formula=f"dc = conj(beta) unbroadcast(g, c); h = conj(alpha) g; {formula}",
        **rest,
    )


OPERATORS = [
    _declare(MM, addmm, addmm_, formula="da = h @ b^H; db = a^H @ h"),
    _declare(SUMMED_BMM, addbmm, addbmm_, formula="da_i = h @ b_i^H; db_i = a_i^H @ h"),
    _declare(BMM, baddbmm, baddbmm_, formula="da_i = h_i @ b_i^H; db_i = a_i^H @ h_i"),
    _declare(
        MV,
        addmv,
        addmv_,
        formula="da = outer(h, conj(b)); db = a^H @ h",
        framework_caveat="If a is empty, torch returns the shape of c instead of broadcasting it.",
    ),
    _declare(OUTER, addr, addr_, formula="da = h @ conj(b); db = h^T @ conj(a)"),
    Operator(
        "dot",
        dot,
        family="blas",
        order=2,
        domain=Domain(a="n", b="n"),
        framework=lambda a, b: torch.dot(a, b),
        analytic=lambda a, b: (np.dot(a, b), lambda g: {"a": g * b.conj(), "b": g * a.conj()}),
        contract=Contract(),
        formula="da = g conj(b); db = g conj(a)",
    ),
]
