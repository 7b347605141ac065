"""Source text for numbers and tensors, exact to the last bit."""

import base64
import math
import textwrap
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from conformance.declaration.specs import Floats
from conformance.execution.dispatch import is_plain
from conformance.generator import floats
from conformance.reproducer import helpers
from conformance.reproducer.script import INDENT, WIDTH, Script, Unwritable

_MOST_SPELT_OUT = 160  # entries; a larger tensor is redrawn or packed
_FEWEST_FILLED = 5  # equal entries that are written as `torch.full`
_MOST_PATCHED = 24  # entries in which a redrawn tensor may differ from its draw
_MOST_BYTES = 2**22  # once compressed
_BEST_COMPRESSION = 8  # more than this is not hoped for, so larger data is not tried
_UNREADABLE = ("torch.float4", "torch.bits")  # dtypes whose entries Python cannot read
_WRAPPER = textwrap.TextWrapper(WIDTH, INDENT, f"{INDENT} ", break_on_hyphens=False)


def number(value: Any) -> str:
    if isinstance(value, complex):
        return f"complex({number(value.real)}, {number(value.imag)})"
    if isinstance(value, float) and math.isnan(value):
        return "torch.nan"
    if isinstance(value, float) and math.isinf(value):
        return "torch.inf" if value > 0 else "-torch.inf"
    return repr(value)


def tensor_source(
    script: Script, tensor: torch.Tensor, drawn_from: tuple[int, Floats] | None = None
) -> str:
    """Return an expression for a fresh, contiguous tensor of these values.

    `drawn_from` is the seed and the spec from which the generator drew it, if it did.
    """
    if not is_plain(tensor) or tensor.is_quantized:
        raise Unwritable(f"a {type(tensor).__name__} of {tensor.dtype} that is not dense")
    values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    shape, dtype, count = list(values.shape), values.dtype, values.numel()
    first = values.flatten()[:1]
    has_numbers = not str(dtype).startswith(_UNREADABLE)
    if not count:
        text = f"torch.zeros({shape}, dtype={dtype})"
    elif has_numbers and count >= _FEWEST_FILLED and _same_bits(values, first.expand(count)).all():
        text = f"torch.full({shape}, {_entries(first)[0]}, dtype={dtype})"
    elif has_numbers and count <= _MOST_SPELT_OUT:
        text = _spelt_out(values)
    elif redrawn := drawn_from and _redrawn(values, *drawn_from):
        text = redrawn
    elif script.tensors is not None:
        text = f"recorded[{len(script.tensors)}].clone()"
        script.tensors.append(values.clone())
    else:
        data = values.flatten().view(torch.uint8).numpy().data
        literal = packed(data, f"a tensor of shape {tuple(shape)}")
        text = f"{script.helper(helpers.unpacked)}({literal}, {dtype}, {shape})"
    return text if tensor.is_cpu else f"{text}.to({str(tensor.device)!r})"


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return a flat mask of the entries that are equal bit for bit."""

    def bytes_by_entry(tensor: torch.Tensor) -> torch.Tensor:
        flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).view(len(flat), -1)

    return (bytes_by_entry(first) == bytes_by_entry(second)).all(-1)


def _entries(vector: torch.Tensor) -> list[str]:
    """Return the text of each entry, with the fewest digits that give it back."""
    if vector.is_complex():
        pairs = zip(_entries(vector.real), _entries(vector.imag), strict=True)
        return [f"complex({real}, {imaginary})" for real, imaginary in pairs]
    exact = vector.tolist()
    shortest = list(exact)
    if vector.is_floating_point() and vector.dtype != torch.float64:
        for digits in range(9, 0, -1):  # nine digits give back any float32
            rounded = [float(f"{entry:.{digits}g}") for entry in exact]
            read_back = torch.tensor(rounded, dtype=torch.float64, device="cpu").to(vector.dtype)
            for position in _same_bits(read_back, vector).nonzero().flatten().tolist():
                shortest[position] = rounded[position]
    return [number(entry) for entry in shortest]


def _spelt_out(values: torch.Tensor) -> str:
    """Return a call of `torch.tensor` that lists the entries, with a line for each long row."""
    entries, dtype = _entries(values.flatten()), f"dtype={values.dtype}"
    if not values.ndim:
        return f"torch.tensor({entries[0]}, {dtype})"
    width = values.shape[-1]
    rows = [", ".join(entries[start : start + width]) for start in range(0, len(entries), width)]
    if values.ndim >= 2:
        rows = [f"[{row}]" for row in rows]
    reshape = f".reshape({list(values.shape)}).clone()" if values.ndim > 2 else ""
    all_rows = ", ".join(rows)
    if len(all_rows) <= WIDTH // 2:
        return f"torch.tensor([{all_rows}], {dtype}){reshape}"
    lines = [_WRAPPER.fill(f"{row},") for row in (rows if width > 2 else [all_rows])]
    return "\n".join(["torch.tensor([", *lines, f"], {dtype}){reshape}"])


def _formulas(spec: Floats) -> Iterator[str]:
    """Yield templates that turn normal values into the generator's commonest patterns."""
    centre, spread, *_ = floats.distribution(spec, floats.NORMAL)
    plain = "{}" if (centre, spread) == (0, 1) else f"({{}} * {spread!r} + {centre!r})"
    yield plain
    yield f"({plain}.abs() + {spread / 2!r})"
    yield from (f"({plain} * 1e-3)", f"({plain} + {10 * spread!r})", "({} * 10)", "({} * 100)")


def _redrawn(values: torch.Tensor, seed: int, spec: Floats) -> str | None:
    """Return an expression that draws the values from their seed, if all but a few come out so."""
    if torch.get_default_device().type != "cpu":
        return None
    dtype, shape = values.dtype, list(values.shape)
    drawn_as = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
    widen = "cdouble" if dtype.is_complex else "double"
    generator = f"torch.Generator().manual_seed({seed})"
    draw = f"torch.randn(\n    {shape}, dtype={drawn_as}, generator={generator}\n).{widen}()"
    normal = eval(draw, {"torch": torch})
    for formula in _formulas(spec):
        drawn = eval(formula.format("normal"), {"normal": normal}).to(dtype)
        (differing,) = (~_same_bits(drawn, values)).nonzero(as_tuple=True)
        if len(differing) <= _MOST_PATCHED:
            text = f"{formula.format(draw)}.to({dtype})"
            if len(differing):
                patches = _spelt_out(values.flatten()[differing])
                text += f".put_(torch.tensor({differing.tolist()}), {patches})"
            return text
    return None


def packed(data: bytes | memoryview, description: str) -> str:
    """Return a string literal that holds the data, compressed."""
    if len(data) <= _BEST_COMPRESSION * _MOST_BYTES:
        compressed = zlib.compress(data, level=1)
        if len(compressed) <= _MOST_BYTES:
            return repr(base64.b64encode(compressed).decode())
    raise Unwritable(f"{description}, too large to write down")
