import sys
import types

import ml_dtypes
import numpy as np
import pytest
import torch

from conformance import UsageError, check, from_pair

ONE = np.float64(1)


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(dtype)


def quick(*args, **options):
    return check(*args, profile="quick", **options)


def sine(x):
    return np.sin(x), x


def sine_backward(x, g):
    return g * np.cos(x)


def doubled_backward(x, g):
    return 2 * g * np.cos(x)


@pytest.mark.parametrize("reference", [None, np.sin, torch.sin, from_pair(sine, sine_backward)])
def test_any_kind_of_reference_tells_right_from_wrong(reference):
    x = normal(4, 6, dtype=np.float32)
    assert quick(from_pair(sine, sine_backward), x, reference=reference).verdict == "pass"
    (finding,) = quick(from_pair(sine, doubled_backward), x, reference=reference).findings
    assert (finding.check, finding.target, finding.declaration) == ("gradient", "x", "")


def test_a_numpy_reference_judges_the_forward():
    outcome = quick(from_pair(sine, sine_backward), normal(4, 6), reference=np.tanh)
    assert [each.check for each in outcome.findings] == ["forward"]


def test_a_reference_that_takes_both_kinds_means_what_it_does_in_numpy():
    def spread(x):
        return x.var(), x

    pair = from_pair(spread, lambda x, g: 2 * g * (x - x.mean()) / x.size)
    assert quick(pair, normal(4, 6), reference=lambda x: x.var()).verdict == "pass"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.complex64])
def test_other_dtypes(dtype):
    pair = from_pair(lambda x: (x * x, x), lambda x, g: (g + g) * np.conj(x))
    assert quick(pair, normal(4, 6, dtype=dtype)).verdict == "pass"


def test_the_pair_gets_the_kind_of_array_that_the_example_holds():
    kinds = set()

    def forward(x):
        kinds.add(type(x))
        return x * 3, None

    pair = from_pair(forward, lambda _, g: kinds.add(type(g)) or g * 3)
    assert quick(pair, torch.randn(4, 6)).verdict == "pass" and kinds == {torch.Tensor}
    kinds.clear()
    assert quick(pair, normal(4, 6)).verdict == "pass" and kinds == {np.ndarray}
    assert pair(np.ones(2)).tolist() == [3, 3]


def test_any_library_that_speaks_dlpack(monkeypatch):
    class Array:
        __module__ = "otherpy.core"

        def __init__(self, values):
            self.values = values
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    library = types.SimpleNamespace(from_dlpack=lambda tensor: Array(np.from_dlpack(tensor)))
    monkeypatch.setitem(sys.modules, "otherpy", library)

    def backward(x, g):
        return Array(g.values * np.cos(x.values) * (1 + (not g.values.flags.c_contiguous)))

    pair = from_pair(lambda x: (Array(np.asarray(np.sin(x.values))), x), backward)
    assert [each.check for each in check(pair, Array(normal(4, 6))).findings] == ["layout"]


def reads_as_dense(x, g):
    dense = np.empty(x.shape, x.dtype).strides
    return g * np.cos(np.lib.stride_tricks.as_strided(x, strides=dense))


def overwrites_cotangent(x, g):
    g *= np.cos(x)
    return g


def writes_past_the_end(x, g):
    if x.flags.c_contiguous and x.base is not None and x.base.untyped_storage().nbytes() > x.nbytes:
        np.lib.stride_tricks.as_strided(x, (x.size + 1,), (x.itemsize,))[-1] = 0
    return g * np.cos(x)


@pytest.mark.parametrize(
    ("backward", "expected"),
    [
        (reads_as_dense, "layout"),
        (overwrites_cotangent, "mutation"),
        (writes_past_the_end, "memory"),
    ],
)
def test_memory_is_checked_where_the_pair_sees_it(backward, expected):
    outcome = quick(from_pair(sine, backward), normal(4, 6))
    assert expected in {each.check for each in outcome.findings}, str(outcome)


def test_a_buffer_that_is_used_again():
    buffers = {}

    def forward(x):
        return np.exp(x, out=buffers.setdefault((x.shape, x.dtype), np.empty_like(x))), x

    outcome = quick(from_pair(forward, lambda x, g: g * np.exp(x)), normal(4, 6))
    assert "state" in {each.check for each in outcome.findings}


def test_a_pair_may_work_in_place():
    def forward(x):
        return np.tanh(x, out=x)[...], x

    outcome = quick(from_pair(forward, lambda y, g: g * (1 - y * y)), normal(4, 6))
    assert outcome.verdict == "pass" and "in place" in str(outcome)


def lookup(index, table, scale=2.0):
    return {"rows": scale * table[index], "first": index[:1]}, (index, table, scale)


def table_gradient(saved, g):
    index, table, scale = saved
    total = np.zeros(table.shape, table.dtype)
    np.add.at(total, index, scale * g["rows"])
    return total


@pytest.mark.parametrize("spelt", [lambda d: d, lambda d: (None, d), lambda d: [None, d, None]])
def test_gradients_go_by_floating_array_or_by_argument(spelt):
    pair = from_pair(lookup, lambda saved, g: spelt(table_gradient(saved, g)))
    assert quick(pair, np.array([1, 0, 1]), normal(5, 4)).verdict == "pass"


def test_an_option_of_the_forward_is_varied():
    def forward(x, negate=False):
        return -x if negate else +x, None

    (finding,) = quick(from_pair(forward, lambda _, g: +g), normal(4, 6)).findings
    assert "negate is True" in finding.message


def scaled(x, factor):
    return factor * x, None


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: from_pair(sine, None), "backward must be callable"),
        (lambda: check(np.sin, normal(4, 6)), "from_pair"),
        (lambda: check(from_pair(np.sin, sine_backward), normal(2, 6)), r"\(out, saved\)"),
        (lambda: check(from_pair(sine, sine_backward), normal(4), order=2), "order=2"),
        (lambda: check(from_pair(sine, sine_backward), np.array(["a"])), "cannot hold"),
        (
            lambda: check(from_pair(scaled, lambda _, g: (g, g.sum())), normal(4), ONE),
            "NumPy scalar",
        ),
        (lambda: check(from_pair(sine, sine), normal(4), reference=lambda x: x.no), "on tensors"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(UsageError, match=words):
        call()


def test_too_many_gradients_are_named():
    outcome = quick(from_pair(sine, lambda x, g: (g, g)), normal(4, 6))
    assert "2 gradients for 1 arguments" in str(outcome)


def test_a_reproducer_fails_until_the_pair_is_repaired():
    (finding,) = quick(from_pair(sine, doubled_backward), normal(4, 6)).findings
    with pytest.raises(AssertionError, match="gradient of `x`"):
        exec(finding.reproducer, {})
    exec(finding.reproducer.replace("doubled_backward", "sine_backward"), {})


def test_gradients_skip_a_number_also_when_an_optional_array_is_left_out():
    def forward(x, scale, w, bias=None):
        return x * scale * w, (x, scale, w)

    pair = from_pair(forward, lambda s, g: (g * s[1] * s[2], g * s[1] * s[0], None))
    assert quick(pair, normal(6), 2.0, normal(6) + 1).verdict == "pass"


def test_a_reference_with_no_gradient_is_not_taken_for_a_surrogate():
    (result,) = quick(from_pair(sine, sine_backward), normal(4, 6), reference=np.sin).results
    assert result.verdict == "pass" and "surrogate_reference" not in result.rules
