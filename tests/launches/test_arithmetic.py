"""Interpreted arithmetic agrees with torch, and with what Triton documents for compiled code."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from conformance.execution.launches.launch_log import Uninterpretable
from tests.engine.kernels import randn
from tests.launches.launching import hazards_of, same_bits

COUNT = 1024
HALVES = [torch.bfloat16, torch.float16]
EIGHTHS = [torch.float8_e4m3fn, torch.float8_e5m2]


@triton.jit
def _mapping(X, Y, OUT, FUNCTION: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(OUT + at, FUNCTION(tl.load(X + at), tl.load(Y + at)))


def mapped(function, x, y=None, dtype=None):
    out = torch.empty(len(x), dtype=dtype or x.dtype)
    assert not hazards_of(_mapping, (1,), x, x if y is None else y, out, function, len(x))
    return out


def spread(seed=0):
    """Return float32 values of many magnitudes."""
    return randn(COUNT, seed=seed).detach() * 2.0 ** torch.arange(-8, 8).repeat(COUNT // 16)


@triton.jit
def first(x, y):
    return x


@triton.jit
def polynomial(x, y):
    return (x + y) * x - y


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_each_operation_rounds_as_in_torch(dtype):
    x, y = spread().to(dtype), spread(1).to(dtype)
    assert same_bits(mapped(polynomial, x, y), (x + y) * x - y)


@pytest.mark.parametrize("dtype", HALVES + EIGHTHS)
def test_a_cast_rounds_to_the_nearest_and_ties_to_even(dtype):
    step = torch.finfo(dtype).eps
    ties = 1 + step * (torch.arange(COUNT) % 4 + 0.5)
    for x in (spread().clamp(-400, 400), ties, ties * torch.finfo(dtype).smallest_normal / 4):
        assert same_bits(mapped(first, x, dtype=dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", HALVES + EIGHTHS)
def test_every_value_of_a_format_is_read_as_in_torch(dtype):
    count = 2 ** (8 * dtype.itemsize)
    x = torch.arange(count).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    assert same_bits(mapped(first, x, dtype=torch.float32), x.float())


def test_float8_saturates_and_half_precision_overflows():
    x = torch.tensor([1e6, -math.inf])
    assert mapped(first, x, dtype=torch.float8_e4m3fn).float().tolist() == [448, -448]
    assert mapped(first, x, dtype=torch.float16).tolist() == [math.inf, -math.inf]


@triton.jit
def truncated(x, y):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


def test_a_cast_toward_zero_drops_bits():
    x = spread()
    expected = (x.view(torch.int32) & -65536).view(torch.float32)
    assert same_bits(mapped(truncated, x), expected)


@triton.jit
def bits(x, y):
    return x.to(tl.int16, bitcast=True)


def test_a_bitcast_sees_the_formats_own_bits():
    x = spread().bfloat16()
    assert torch.equal(mapped(bits, x, dtype=torch.int16), x.view(torch.int16))


@triton.jit
def quotient(x, y):
    return x // y


@triton.jit
def remainder(x, y):
    return x % y


def test_integers_divide_as_in_c():
    x, y = torch.tensor([7, -7, 7, -7]).int(), torch.tensor([2, 2, -2, -2]).int()
    assert mapped(quotient, x, y).tolist() == [3, -3, -3, 3]
    assert mapped(remainder, x, y).tolist() == [1, -1, 1, -1]


@triton.jit
def larger(x, y):
    return tl.maximum(x, y)


@triton.jit
def larger_or_nan(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


def test_a_maximum_drops_nan_unless_told_otherwise():
    x, y = torch.tensor([math.nan, 1.0]), torch.tensor([2.0, math.nan])
    assert mapped(larger, x, y).tolist() == [2, 1]
    assert mapped(larger_or_nan, x, y).isnan().all()


@triton.jit
def _library(X, OUT, NAME: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(OUT + at, getattr(libdevice, NAME)(tl.load(X + at)))


IN_TORCH = {
    name: getattr(torch, name)
    for name in "tanh erf erfc erfinv exp exp2 expm1 log log1p log2 rsqrt asin lgamma".split()
} | {"rint": torch.round, "fast_expf": torch.exp, "normcdf": torch.special.ndtr}


@pytest.mark.parametrize("name", IN_TORCH)
def test_libdevice_agrees_with_torch(name):
    x, out = torch.linspace(0.01, 0.99, 64), torch.empty(64)
    _library[(1,)](x, out, name, 64)
    torch.testing.assert_close(out, IN_TORCH[name](x.double()).float(), rtol=2**-23, atol=0)


def test_libdevice_rounds_halves_away_from_zero():
    out = torch.empty(4)
    _library[(1,)](torch.tensor([0.5, 1.5, 2.5, -0.5]), out, "round", 4)
    assert out.tolist() == [1, 2, 3, -1]


@triton.jit
def _assembly(X, OUT, TEXT: tl.constexpr):
    at = tl.arange(0, 64)
    y = tl.inline_asm_elementwise(TEXT, "=f,f", [tl.load(X + at)], tl.float32, True, 1)
    tl.store(OUT + at, y)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tanh.approx.f32 $0, $1;", torch.tanh),
        ("ex2.approx.ftz.f32 $0, $1;", torch.exp2),
        ("rcp.approx.f32 $0, $1;", torch.reciprocal),
        ("mul.f32 $0, $1, 0f40400000;", lambda x: 3 * x),
    ],
)
def test_one_instruction_of_ptx(text, expected):
    x, out = torch.linspace(0.1, 3, 64), torch.empty(64)
    _assembly[(1,)](x, out, text)
    torch.testing.assert_close(out, expected(x))


@pytest.mark.parametrize("text", ["add.rz.f32 $0, $1, $1;", "neg.f32 $0, $1; neg.f32 $0, $0;"])
def test_other_assembly_is_refused_and_never_guessed(text):
    with pytest.raises(Uninterpretable, match=r"test_arithmetic.py:\d+: the inline assembly"):
        _assembly[(1,)](torch.ones(64), torch.empty(64), text)


@triton.jit
def _product(A, B, OUT, PRECISION: tl.constexpr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(OUT + at, tl.dot(tl.load(A + at), tl.load(B + at), input_precision=PRECISION))


def product_error(dtype, precision=None, size=32):
    a, b = (randn(size, size, seed=seed).detach().to(dtype) for seed in (1, 2))
    _product[(1,)](a, b, out := torch.empty(size, size), precision, size)
    exact = a.double() @ b.double()
    return float((out - exact).abs().max() / exact.abs().max())


def test_a_float32_product_is_tf32_by_default():
    assert 2**-13 < product_error(torch.float32) < 2**-8
    assert product_error(torch.float32, "ieee") < 2**-20


@pytest.mark.parametrize("dtype", HALVES + EIGHTHS)
def test_a_narrow_product_accumulates_in_float32(dtype):
    assert product_error(dtype) < 2**-20


def test_a_product_that_is_too_small_for_tensor_cores_gets_the_compilers_error():
    with pytest.raises(triton.CompilationError, match="K >= 16"):
        product_error(torch.float16, size=8)


@triton.jit
def _scalars(OUT, count, scale):
    tl.store(OUT, count * count)
    tl.store(OUT + 1, scale.to(tl.float64))


def test_scalar_arguments_are_int32_and_float32():
    _scalars[(1,)](out := torch.empty(2, dtype=torch.float64), 2**16 + 1, 0.1)
    assert out.tolist() == [2**17 + 1, torch.tensor(0.1).item()]
    _scalars[(1,)](out, 2**31, 0.1)
    assert out[0] == 2**62


@triton.jit
def _widened_stride(OUT, stride):
    tl.store(OUT, stride.to(tl.int64))


def test_an_argument_of_one_is_a_constant_as_when_compiled():
    _widened_stride[(1,)](out := torch.empty(1, dtype=torch.int64), 5)
    assert out == 5
    with pytest.raises(triton.CompilationError, match="no attribute 'to'"):
        _widened_stride[(1,)](out, 1)


@triton.jit
def _affine(decay, value, later_decay, later_value):
    return decay * later_decay, value * later_decay + later_value


@triton.jit
def _scan(DECAY, VALUE, OUT, REVERSE: tl.constexpr):
    at = tl.arange(0, 16)
    _, state = tl.associative_scan((tl.load(DECAY + at), tl.load(VALUE + at)), 0, _affine, REVERSE)
    tl.store(OUT + at, state)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_keeps_the_order_of_its_operands(reverse):
    decay, value = randn(16).detach(), randn(16, seed=1).detach()
    _scan[(1,)](decay, value, out := torch.empty(16), reverse)
    state, expected = 0, torch.empty(16)
    for position in reversed(range(16)) if reverse else range(16):
        expected[position] = state = state * decay[position] + value[position]
    torch.testing.assert_close(out, expected)


@triton.jit
def _reductions(X, OUT):
    rows = tl.arange(0, 4)
    x = tl.load(X + rows[:, None] * 16 + tl.arange(0, 16)[None, :])
    tl.store(OUT + rows, tl.sum(x, 1))
    tl.store(OUT + 4 + rows, tl.max(x, 1))
    tl.store(OUT + 8 + rows, tl.argmin(x, 1))
    tl.store(OUT + 12 + rows, tl.sum(tl.cumsum(tl.sort(x, 1), 1), 1))


def test_reductions_agree_with_torch():
    x = randn(4, 16).detach().round()  # with ties, of which the first counts
    _reductions[(1,)](x, out := torch.empty(4, 4))
    expected = x.sum(1), x.amax(1), x.argmin(1).float(), x.sort(1).values.cumsum(1).sum(1)
    assert torch.equal(out, torch.stack(expected))


@triton.jit
def _histogram(INDEX, COUNTS, LARGEST, VALUE):
    at = tl.arange(0, 8)
    tl.atomic_add(COUNTS + tl.load(INDEX + at), 1.0)
    tl.atomic_max(LARGEST + tl.load(INDEX + at), tl.load(VALUE + at))


def test_atomics_on_one_address_all_take_effect():
    index, counts, largest = (
        torch.tensor([0, 1, 1, 0, 0, 0, 1, 0]),
        torch.zeros(2),
        -9 * torch.ones(2),
    )
    _histogram[(2,)](index, counts, largest, torch.arange(-8.0, 0))
    assert counts.tolist() == [10, 6] and largest.tolist() == [-1, -2]


@triton.jit
def _from_descriptors(source, X, OUT, rows):
    target = tl.make_tensor_descriptor(OUT, [rows, 16], [16, 1], [4, 16])
    block = source.load([4 * tl.program_id(0), 0])
    target.store([4 * tl.program_id(0), 0], block + tl.sum(block))


def test_descriptors_pad_their_loads_and_clip_their_stores():
    x, out = torch.ones(6, 16, dtype=torch.bfloat16), torch.zeros(6, 16, dtype=torch.bfloat16)
    source = TensorDescriptor.from_tensor(x, [4, 16])
    assert not hazards_of(_from_descriptors, (2,), source, x, out, 6)
    assert out[:, 0].tolist() == [65] * 4 + [33] * 2


@triton.jit
def _control_flow(OUT, count, BIAS):
    total = 0
    for step in range(count):
        if step > 0 and not (step & 1) > 0:
            total += step.to(tl.int32)
    if BIAS is not None:
        total += tl.load(BIAS)
    tl.store(OUT, min(total, 100))


def test_loops_and_branches_take_run_time_values():
    _control_flow[(1,)](out := torch.empty(1, dtype=torch.int32), 7, None)
    assert out == 2 + 4 + 6
    _control_flow[(1,)](out, 7, torch.tensor([1000]).int())
    assert out == 100
