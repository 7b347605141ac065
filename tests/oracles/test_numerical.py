"""The numerical oracle alone: differences, their error estimates, and the check built on them."""

import math

import pytest
import torch

from conformance.dtypes import roundoff
from conformance.oracles.differences import UNKNOWN, Differences, step_scales
from conformance.oracles.numerical import VjpCheck, signed_direction
from conformance.oracles.rounding import Arithmetic


def normal(size, dtype=torch.float64, seed=0):
    return torch.randn(size, dtype=dtype, generator=torch.Generator().manual_seed(seed + 99))


class Setting:
    """A function at `x`, under a fixed cotangent, with autograd's gradient and no allowance."""

    def __init__(self, function, x, unit=None):
        self.calls = 0
        source = x.clone().requires_grad_()
        output = function(source)
        self.cotangent = normal(output.shape, output.dtype, seed=1)
        (self.gradient,) = torch.autograd.grad(output, source, self.cotangent)

        def forward(tensors):
            self.calls += 1
            return {"y": function(tensors["x"])}

        self.unit = unit or roundoff(x.dtype)
        self.arithmetic = Arithmetic(x.dtype, self.unit)
        self.differences = Differences(forward, {"x": x}, {"y": self.cotangent}, self.unit)
        self.direction = signed_direction({"x": x}, ["x"], 0)

    def check(self, gradient=None, least=0.0):
        claimed = {"x": self.gradient if gradient is None else gradient}
        return VjpCheck(self.differences, claimed, self).run(0, least)

    def along(self, name, gradient, direction):
        return 0.0

    def output_noise(self, unit):
        return {"y": torch.zeros_like(self.cotangent)}

    def with_entry(self, position, factor):
        gradient = self.gradient.clone()
        gradient[position] *= factor
        return gradient


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("function", [torch.sin, torch.exp, lambda x: x.softmax(0), torch.abs])
def test_the_error_estimate_covers_the_error_and_is_small(function, dtype):
    for seed in range(10):
        setting = Setting(function, normal(50, dtype, seed))
        terms = setting.gradient.double() * setting.direction["x"]
        slope = setting.differences.slope(setting.direction, setting.differences.step)
        assert abs(slope.value - terms.sum()) <= 4 * slope.error
        assert slope.error < 8 * setting.unit**0.5 * terms.norm()


def test_a_direction_moves_every_entry_and_crosses_no_zero():
    x = torch.tensor([1e-30, -3.0, 0.0, math.inf], dtype=torch.float64)
    direction = signed_direction({"x": x}, ["x"], 0)["x"]
    assert direction.isfinite().all() and direction.all()
    assert (direction[:2].abs() <= x[:2].abs()).all()
    assert step_scales(x, least=0.5).tolist() == [0.5, 3.0, 0.5, 0.5]


def test_a_step_outside_the_domain_gives_no_estimate():
    setting = Setting(torch.acos, torch.tensor([1 - 1e-9], dtype=torch.float64))
    assert setting.differences.slope(setting.direction, setting.differences.step) == UNKNOWN
    assert not setting.check().slopes


def test_a_right_gradient_costs_the_same_calls_at_any_size():
    small, large = (Setting(torch.tanh, normal(size)) for size in (8, 2**14))
    assert small.check().resolutions["x"] < 1e-8 and large.check().resolutions["x"] < 1e-8
    assert small.calls == large.calls <= 9


@pytest.mark.parametrize("position", [0, 1234, 4098])
def test_bisection_finds_the_entry_in_logarithmically_many_calls(position):
    setting = Setting(torch.sin, normal(4099))
    (slope,) = setting.check(setting.with_entry(position, 1.001)).slopes
    assert (slope.position, slope.factor) == (position, None)
    assert slope.value == pytest.approx(setting.gradient[position].item(), abs=slope.allowed)
    assert setting.calls < 100


def test_a_complex_entry_is_found_by_its_part():
    setting = Setting(torch.exp, normal(6, torch.complex128))
    wrong = setting.gradient.clone()
    wrong[4] = wrong[4].conj().item()
    assert not setting.check().slopes
    assert [slope.position for slope in setting.check(wrong).slopes] == [9]


def test_a_bias_below_the_noise_of_any_entry_is_a_factor():
    setting = Setting(lambda x: x.sin().sum(), normal(2**14, torch.float32).abs() / 4)
    (slope,) = setting.check(setting.gradient * 1.01).slopes
    assert slope.factor == pytest.approx(1.01, abs=1e-3)


def test_a_nan_is_wrong_where_the_slope_is_finite():
    setting = Setting(torch.sin, normal(5))
    (slope,) = setting.check(setting.with_entry(3, math.nan)).slopes
    assert slope.position == 3


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_any_subgradient_passes_at_a_kink_but_an_error_beside_it_does_not(share):
    setting = Setting(torch.relu, torch.tensor([0.0, 2.0, -1.0, 0.5], dtype=torch.float64))
    setting.gradient[0] = share * setting.cotangent[0]
    result = setting.check()
    assert not result.slopes and result.rough == ["x"] and result.resolutions["x"] < 1e-8
    assert [slope.position for slope in setting.check(setting.with_entry(3, 1.001)).slopes] == [3]


def test_tied_maxima_may_share_their_gradient_in_any_way():
    setting = Setting(torch.amax, torch.tensor([2.0, 2.0, 1.0], dtype=torch.float64))
    for shares in ([1.0, 0.0, 0.0], [0.25, 0.75, 0.0]):
        result = setting.check(torch.tensor(shares).double() * setting.cotangent)
        assert not result.slopes and result.resolutions["x"]


def test_nothing_is_judged_at_a_jump():
    setting = Setting(lambda x: x + x.floor(), torch.tensor([1.0, 2.0], dtype=torch.float64))
    result = setting.check(setting.gradient * 3)
    assert (result.resolutions, result.slopes, result.unresolved) == ({}, [], ["x"])


def test_tiny_entries_are_seen_with_a_least_scale():
    setting = Setting(torch.exp, torch.tensor([1.0, 1e-20], dtype=torch.float64))
    wrong = setting.with_entry(1, 2)
    assert not setting.check(wrong).slopes
    assert [slope.position for slope in setting.check(wrong, least=0.125).slopes] == [1]


@pytest.mark.parametrize("inner", [torch.float64, torch.float32, torch.bfloat16])
def test_the_real_precision_is_measured(inner):
    setting = Setting(lambda x: x.to(inner).tanh().double(), normal(64))
    assert setting.differences.real_roundoff(setting.direction) == roundoff(inner)


def test_float32_inside_float64_is_judged_at_its_real_precision():
    setting = Setting(lambda x: x.float().tanh().double(), normal(64), roundoff(torch.float32))
    result = setting.check()
    assert not result.slopes and result.resolutions["x"] < 1e-3
    assert setting.check(setting.gradient * 1.01).slopes
