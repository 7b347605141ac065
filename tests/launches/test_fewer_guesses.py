"""With no reference, a Triton kernel is spared the calls that nothing shows to be valid."""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl

from tests.engine.kernels import assert_passes, kernel, quick, randn
from tests.engine.unexplained import first_failure

INDEX = torch.tensor([5, 0, 7])


@triton.jit
def move_rows(SOURCE, TARGET, INDEX, width, SCATTERS: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, 256)
    other = tl.load(INDEX + row)
    source, target = (row, other) if SCATTERS else (other, row)
    values = tl.load(SOURCE + source * width + at, at < width, 0)
    tl.store(TARGET + target * width + at, values, at < width)


def moved(x, index, rows, scatters):
    assert x.shape[1] <= 256
    out = x.new_zeros(rows, x.shape[1])
    move_rows[(len(index),)](x.contiguous(), out, index.contiguous(), x.shape[1], scatters)
    return out


def gather(x, index):
    return moved(x, index, len(index), False)


def test_indices_stay_distinct_if_the_forward_stores_at_them():
    scatter = kernel(lambda x, i: moved(x, i, 8, True), lambda g, _, i: (gather(g, i), None))
    (result,) = assert_passes(quick(scatter, randn(3, 6), INDEX)).results
    assert any(text.startswith("repeated indices in `arg1`") for text in result.unreached)


def test_a_backward_that_stores_at_repeated_indices_fails():
    racing = kernel(gather, lambda g, x, index: (moved(g, index, len(x), True), None))
    assert first_failure(racing, randn(8, 6), INDEX) == "memory"


def test_an_axis_that_a_held_table_indexes_keeps_its_length():
    pattern = SimpleNamespace(rows=INDEX)

    def picking(is_wrong):
        return kernel(
            lambda x: gather(x, pattern.rows),
            lambda g, x: moved(g, pattern.rows, 8, True) * (1 + is_wrong(x.shape[1])),
        )

    (result,) = assert_passes(quick(picking(lambda _: False), randn(8, 6))).results
    assert any(text.startswith("other lengths of arg0.shape[0]") for text in result.unreached)
    assert first_failure(picking(lambda width: width > 32), randn(8, 6)) == "gradient"
