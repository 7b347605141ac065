"""Source text for numbers and tensors, exact to the last bit."""

import base64
import math
import textwrap
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from conformance.declaration.specs import Floats
from conformance.dtypes import is_inexact
from conformance.generator import floats
from conformance.reproducer import helpers
from conformance.reproducer.script import WIDTH, Script, Unwritable

_SPELT_OUT = 160  # entries
_PATCHES = 24
_MOST_BYTES = 2**22
_WRAPPER = textwrap.TextWrapper(WIDTH, " " * 4, " " * 5, break_on_hyphens=False)

Origin = tuple[int, Floats]  # the seed and the spec from which a tensor was drawn


def number(value: Any) -> str:
    if isinstance(value, complex):
        return f"complex({number(value.real)}, {number(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"{'-' if value < 0 else ''}torch.{'nan' if value != value else 'inf'}"
    return repr(value)


def tensor_source(script: Script, tensor: torch.Tensor, origin: Origin | None = None) -> str:
    """An expression for a fresh, contiguous tensor of these values."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise Unwritable(f"a tensor of shape {tuple(tensor.shape)} that is not dense")
    values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    shape, dtype = list(values.shape), values.dtype
    if not values.numel():
        text = f"torch.zeros({shape}, dtype={dtype})"
    elif values.numel() > 4 and _same(values, values.flatten()[0].expand(shape)).all():
        text = f"torch.full({shape}, {_entries(values.flatten()[:1])[0]}, dtype={dtype})"
    elif values.numel() <= _SPELT_OUT:
        text = _spelt_out(values)
    else:
        text = (origin and _redrawn(values, *origin)) or _packed_tensor(script, values)
    return text if tensor.is_cpu else f"{text}.to({str(tensor.device)!r})"


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Bit for bit, by entry."""
    dense = (
        each.flatten().clone(memory_format=torch.contiguous_format) for each in (first, second)
    )
    bits = [each.view(torch.uint8).view(len(each), -1) for each in dense]
    return (bits[0] == bits[1]).all(-1)


def _entries(vector: torch.Tensor) -> list[str]:
    """Each with the fewest digits that give it back."""
    if vector.is_complex():
        real, imaginary = _entries(vector.real), _entries(vector.imag)
        return [f"complex({a}, {b})" for a, b in zip(real, imaginary, strict=True)]
    exact = vector.tolist()
    shortest = list(exact)
    for digits in range(9, 0, -1) if is_inexact(vector.dtype) and vector.itemsize < 8 else ():
        rounded = [float(f"{each:.{digits}g}") for each in exact]
        fits = _same(
            torch.tensor(rounded, dtype=torch.float64, device="cpu").to(vector.dtype), vector
        ).tolist()
        shortest = [
            new if ok else old for old, new, ok in zip(shortest, rounded, fits, strict=True)
        ]
    return [number(each) for each in shortest]


def _spelt_out(values: torch.Tensor) -> str:
    entries, dtype = _entries(values.flatten()), f"dtype={values.dtype}"
    width = values.shape[-1] if values.ndim else 1
    rows = [", ".join(entries[start : start + width]) for start in range(0, len(entries), width)]
    if values.ndim >= 2:
        rows = [f"[{row}]" for row in rows]
    view = f".reshape({list(values.shape)}).clone()" if values.ndim > 2 else ""
    inner = ", ".join(rows)
    if len(inner) <= WIDTH // 2 or not values.ndim:
        return f"torch.tensor({f'[{inner}]' if values.ndim else inner}, {dtype}){view}"
    lines = [_WRAPPER.fill(f"{row},") for row in (rows if width > 2 else [inner])]
    return "\n".join(["torch.tensor([", *lines, f"], {dtype}){view}"])


def _formulas(spec: Floats) -> Iterator[str]:
    """How the commonest patterns come from normal values."""
    centre, spread, *_ = floats.distribution(spec, floats.NORMAL)
    plain = "{}" if (centre, spread) == (0, 1) else f"({{}} * {spread!r} + {centre!r})"
    yield plain
    yield f"({plain}.abs() + {spread / 2!r})"
    yield from (f"({plain} * 1e-3)", f"({plain} + {10 * spread!r})", "({} * 10)", "({} * 100)")


def _redrawn(values: torch.Tensor, seed: int, spec: Floats) -> str:
    """The generator's own draw, if all but a few entries come out of it. Otherwise nothing."""
    dtype, shape = values.dtype, list(values.shape)
    drawn_as = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
    wide = "cdouble" if dtype.is_complex else "double"
    generator = f"torch.Generator().manual_seed({seed})"
    draw = f"torch.randn(\n    {shape}, dtype={drawn_as}, generator={generator}\n).{wide}()"
    if torch.get_default_device().type != "cpu":
        return ""
    normal = eval(draw, {"torch": torch})
    for formula in _formulas(spec):
        drawn = eval(formula.format("normal"), {"normal": normal}).to(dtype)
        (odd,) = (~_same(drawn, values)).nonzero(as_tuple=True)
        if len(odd) <= _PATCHES:
            text = f"{formula.format(draw)}.to({dtype})"
            if not len(odd):
                return text
            return f"{text}.put_(torch.tensor({odd.tolist()}), {_spelt_out(values.flatten()[odd])})"
    return ""


def packed(data: bytes | memoryview, what: str) -> str:
    """A string literal of compressed bytes."""
    if len(data) > 8 * _MOST_BYTES or len(data := zlib.compress(data, 1)) > _MOST_BYTES:
        raise Unwritable(f"{what}, too large to write down")
    return repr(base64.b64encode(data).decode())


def _packed_tensor(script: Script, values: torch.Tensor) -> str:
    if script.tensors is not None:
        script.tensors.append(values.clone())
        return f"recorded[{len(script.tensors) - 1}].clone()"
    data = values.flatten().view(torch.uint8).numpy().data
    text = packed(data, f"a tensor of shape {tuple(values.shape)}")
    return f"{script.helper(helpers.unpacked)}({text}, {values.dtype}, {list(values.shape)})"
