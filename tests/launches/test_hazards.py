"""Each access is held against its own tensor, and against those of the other programs."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from conformance.execution.launches.addresses import noting_addresses
from conformance.execution.launches.launch_log import Uninterpretable
from tests.launches.launching import hazards_of, line_of


@triton.jit
def _copy(X, Y, shift, loaded, stored):
    at = tl.arange(0, 8)
    x = tl.load(X + at + shift, at < loaded, 0)  # load
    tl.store(Y + at, tl.where(at < stored, x, 0), at < stored)  # store


def test_masked_lanes_may_point_anywhere():
    assert not hazards_of(_copy, (1,), torch.ones(5), y := torch.zeros(5), 0, 5, 5)
    assert y.tolist() == [1] * 5


@pytest.mark.parametrize(("shift", "loaded", "offset"), [(0, 8, 5), (-2, 5, -2)])
def test_a_load_outside_is_found_though_its_value_is_never_used(shift, loaded, offset):
    found = hazards_of(_copy, (1,), torch.ones(5), torch.zeros(5), shift, loaded, 5)
    assert f"loads outside `X` at {line_of(_copy, 'load')}" in found["load"]
    assert f"offset {offset}," in found["load"] and len(found) == 1


def test_a_store_outside_is_found_and_does_no_harm():
    memory = torch.zeros(8)
    y = torch.empty(0).set_(memory.untyped_storage()[: 5 * memory.itemsize], 0, (5,))
    found = hazards_of(_copy, (1,), torch.ones(8), y, 0, 8, 8)
    assert f"stores outside `Y` at {line_of(_copy, 'store')}" in found["store"]
    assert memory.tolist() == [1] * 5 + [0] * 3


def test_a_view_may_reach_the_rest_of_its_base():
    assert not hazards_of(_copy, (1,), torch.ones(8)[:1], torch.zeros(8), 0, 8, 8)
    assert not hazards_of(_copy, (1,), torch.ones(8)[:1].detach(), torch.zeros(8), 0, 8, 8)
    assert "load" in hazards_of(_copy, (1,), torch.ones(8)[2:3], torch.zeros(8), 0, 8, 8)


@triton.jit
def _far_row(X, Y, row, stride, WIDE: tl.constexpr):
    if WIDE:
        row = row.to(tl.int64)
    tl.store(Y, tl.load(X + row * stride))


def test_an_offset_that_overflows_32_bits_is_named():
    x, y = torch.empty(2**31 + 1, dtype=torch.int8), torch.zeros(1, dtype=torch.int8)
    x[-1] = 7
    assert not hazards_of(_far_row, (1,), x, y, 2, 2**30, True) and y == 7
    assert (
        "2,147,483,648 overflows 32 bits"
        in hazards_of(_far_row, (1,), x, y, 2, 2**30, False)["load"]
    )


@triton.jit
def _sum(X, TOTAL, LOCKS, HOW: tl.constexpr):
    x = tl.load(X + tl.program_id(0))
    if HOW == "atomic":
        tl.atomic_add(TOTAL, x)
    elif HOW == "atomic after a store":
        if tl.program_id(0) == 0:
            tl.store(TOTAL, 0.0)
        tl.atomic_add(TOTAL, x)
    else:
        lock = LOCKS + (tl.program_id(0) if HOW == "a lock each" else 0)
        if HOW != "plain":
            while tl.atomic_cas(lock, 0, 1) == 1:
                pass
        if HOW == "released early":
            tl.atomic_xchg(lock, 0)
        tl.store(TOTAL, tl.load(TOTAL) + x)  # update
        if HOW != "plain" and HOW != "released early":
            tl.atomic_xchg(lock, 0)


def summed(how):
    total, locks = torch.zeros(1), torch.zeros(3, dtype=torch.int32)
    found = hazards_of(_sum, (3,), torch.tensor([1.0, 2, 4]), total, locks, how)
    assert total == 7  # in the interpreter's order, every way gives the right sum
    return found


@pytest.mark.parametrize("how", ["atomic", "locked"])
def test_atomics_and_locks_are_no_race(how):
    assert not summed(how)


@pytest.mark.parametrize("how", ["plain", "a lock each", "released early"])
def test_a_race_is_found_also_beside_a_lock(how):
    assert f"race for an entry of `TOTAL` at {line_of(_sum, 'update')}" in summed(how)["race"]


def test_zeroing_races_with_another_programs_atomic():
    assert "race" in summed("atomic after a store")


@triton.jit
def _last_one_sums(PARTS, TOTAL, COUNTER, COUNTS_FIRST: tl.constexpr):
    if COUNTS_FIRST:
        before = tl.atomic_add(COUNTER, 1)
    tl.store(PARTS + tl.program_id(0), 1.0)
    if not COUNTS_FIRST:
        before = tl.atomic_add(COUNTER, 1)
    if before == 3:
        tl.store(TOTAL, tl.sum(tl.load(PARTS + tl.arange(0, 4))))


@pytest.mark.parametrize("counts_first", [False, True])
def test_a_counter_orders_only_what_came_before_it(counts_first):
    tensors = torch.zeros(4), torch.zeros(1), torch.zeros(1, dtype=torch.int32)
    assert ("race" in hazards_of(_last_one_sums, (4,), *tensors, counts_first)) == counts_first


@triton.jit
def _all_store(Y, step):
    tl.store(Y, 5 + step * tl.program_id(0))


def test_programs_may_store_one_value_and_not_two():
    assert not hazards_of(_all_store, (3,), torch.zeros(1), 0)
    assert "race" in hazards_of(_all_store, (3,), torch.zeros(1), 2)


@triton.jit
def _shift(X, Y):
    tl.store(Y + tl.program_id(0), tl.load(X + tl.program_id(0) + 1))


def test_a_race_through_two_arguments_that_share_memory():
    x = torch.arange(4.0)
    assert not hazards_of(_shift, (3,), x, torch.empty(3))
    assert "race" in hazards_of(_shift, (3,), x, x)


@triton.jit
def _waits_for_the_next(FLAG):
    if tl.program_id(0) == 0:
        while tl.atomic_add(FLAG, 0) == 0:
            pass
    else:
        tl.atomic_xchg(FLAG, 1)


def test_a_wait_for_a_later_program_ends():
    with pytest.raises(Uninterpretable, match="waits for a later one"):
        _waits_for_the_next[(2,)](torch.zeros(1, dtype=torch.int32))


@triton.jit
def _from_table(TABLE, Y, offset):
    x = tl.load(TABLE + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(Y + tl.program_id(0), tl.load(x + offset))


def test_a_pointer_from_a_table_has_its_own_tensors_bounds():
    tensors, y = [torch.arange(4.0), torch.arange(10.0, 13)], torch.zeros(2)
    with noting_addresses():
        table = torch.tensor([tensor.data_ptr() for tensor in tensors])
    assert not hazards_of(_from_table, (2,), table, y, 2) and y.tolist() == [2, 12]
    assert "Program (1, 0, 0)" in hazards_of(_from_table, (2,), table, y, 3)["load"]


def test_anything_with_an_address_and_a_dtype_is_a_pointer():
    x, y = torch.arange(8.0), torch.zeros(8)
    pointer = SimpleNamespace(dtype=x.dtype, data_ptr=lambda: x.data_ptr() + 3 * x.itemsize)
    with noting_addresses():
        assert not hazards_of(_copy, (1,), pointer, y, 0, 5, 5) and y[:5].equal(x[3:])
        assert "load" in hazards_of(_copy, (1,), pointer, y, 0, 6, 5)


@triton.jit
def _update(X, Y, HOW: tl.constexpr):
    if HOW == "add":
        tl.atomic_add(X, 1.0)  # add
    else:
        tl.store(X, tl.load(X) * 2 if HOW == "scale" else tl.maximum(tl.load(X), 5))  # store
    tl.store(Y, tl.load(X))


@pytest.mark.parametrize(
    ("how", "options", "result", "marker"),
    [
        ("add", {}, 4, "add"),
        ("add", {"reset_to_zero": ["X"]}, 4, ""),
        ("scale", {"reset_to_zero": ["Y"]}, 6, "store"),
        ("scale", {"restore_value": ["X"]}, 6, ""),
        ("clamp", {}, 5, ""),
    ],
)
def test_timing_must_not_repeat_an_update(how, options, result, marker):
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    x, y = torch.tensor([3.0]), torch.empty(1)
    found = hazards_of(triton.autotune(configs, [], **options)(_update), (1,), x, y, how)
    assert x == y == result and bool(found) == bool(marker)
    assert not marker or f"updates `X` in place at {line_of(_update, marker)}" in found["update"]


@triton.jit
def _fill(Y, value, BLOCK: tl.constexpr):
    tl.store(Y + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), value)


def test_what_a_launch_returns_can_be_launched_again():
    y = torch.zeros(4)
    compiled = _fill.warmup(y, 2.0, BLOCK=2, num_warps=2, grid=(1,))
    compiled._init_handles()
    assert compiled.n_regs and compiled.metadata.shared and not y.any()
    compiled[(1, 1, 1)](y, 3.0, 2)
    assert y.tolist() == [3, 3, 0, 0]
    _fill[(1,)](y, 4.0, 2)[(2, 1, 1)](y, 5.0)
    assert y.tolist() == [5] * 4
