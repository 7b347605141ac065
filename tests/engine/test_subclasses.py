"""Tensor subclasses as arguments, parameters and outputs, and collectives in a group of one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._pytree import tree_map

import conformance
from tests.engine.kernels import assert_passes, checks_failed, kernel, quick, randn, wrong_if

aten = torch.ops.aten
X = randn(4, 16)


class Packed(torch.Tensor):
    """Integer codes and a scale. As in quantisation libraries, it has only a few operators."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        if func is not aten.mm.default:
            raise NotImplementedError(func)
        return func(*tree_map(lambda t: t.codes * t.scale if isinstance(t, cls) else t, args))


def packed():
    return Packed((40 * randn(16, 8)).to(torch.int8), torch.tensor(0.02))


def product(factor):
    return kernel(torch.mm, lambda g, x, w: (factor * g @ (w.codes * w.scale).to(g).T, None))


class Frozen(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.product = nn.Parameter(packed(), requires_grad=False), product(factor)

    def forward(self, x):
        return self.product(x, self.weight)


@pytest.mark.parametrize(
    ("call", "name"),
    [(lambda f: (product(f), X, packed()), "arg1"), (lambda f: (Frozen(f), X), "self.weight")],
    ids=["argument", "parameter"],
)
def test_a_quantised_weight_is_a_listed_constant(call, name):
    (result,) = assert_passes(quick(*call(1))).results
    assert any(f"`{name}`, a Packed" in each for each in result.unreached)
    assert checks_failed(quick(*call(1.01))) == {"gradient"}


def test_a_constant_that_takes_a_gradient_is_left_without_one():
    weight = packed().requires_grad_()
    assert_passes(quick(lambda x: product(1)(x, weight), X))
    assert weight.grad is None


def test_a_subclass_that_the_forward_makes():
    def through(factor):
        return kernel(
            lambda x, w: torch.mm(x, Packed(w.clone(), w.new_ones(()))),
            lambda g, x, w: (g @ w.T, factor * x.T @ g),
        )

    assert_passes(quick(through(1), X, randn(16, 3)))
    assert checks_failed(quick(through(1.01), X, randn(16, 3))) == {"gradient"}


def test_an_output_whose_values_are_hidden_is_listed():
    (result,) = assert_passes(quick(lambda x: (x.sin(), packed()), X)).results
    assert "`output[1]`, a subclass whose values cannot be read" in result.unreached


@pytest.mark.filterwarnings("ignore")
def test_outputs_that_are_nested_quantised_packed_or_without_values():
    def forward(x, is_wrong):
        nested = torch.nested.as_nested_tensor([wrong_if(is_wrong, x), x.sin()])
        codes = torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8)
        pairs = torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        return nested, codes, pairs, torch.empty(4, device="meta")

    assert_passes(quick(lambda x: forward(x, False), X))
    assert checks_failed(quick(lambda x: forward(x, True), X)) == {"gradient"}


def test_an_output_in_float8_is_judged():
    def quantised(x, largest=448):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
        return (x / scale).clamp(max=largest).to(torch.float8_e4m3fn), scale

    assert_passes(quick(lambda x: quantised(x), X, reference=quantised, order=0))
    clipped = quick(lambda x: quantised(x, 240), X, reference=quantised, order=0)
    assert checks_failed(clipped) == {"forward"}


def test_an_example_of_nothing_but_hidden_values_is_refused():
    with pytest.raises(conformance.UsageError, match="is a Packed, whose values cannot be varied"):
        quick(torch.sin, packed())


def test_an_audit_judges_a_kernel_with_a_quantised_weight():
    for factor, verdict in ((1, "pass"), (1.01, "fail")):
        with conformance.record(model := Frozen(factor)) as recording:
            model(X.clone().requires_grad_()).square().sum().backward()
        assert recording.check(profile="quick").verdict == verdict


def scaled_product(backward):
    def quantised(t):
        scale = t.abs().max() / 400
        return (t / scale).to(torch.float8_e4m3fn).to(t.dtype) * scale

    return kernel(lambda x, w: quantised(x) @ quantised(w), backward)


def test_a_product_in_scaled_float8_is_offered_a_surrogate():
    outcome = quick(scaled_product(lambda g, x, w: (g @ w.T, x.T @ g)), X, randn(16, 8))
    assert outcome.declaration == 'surrogate=["arg0", "arg1"]'


def test_a_maximum_with_a_wrong_index_is_not():
    def backward(g, x):
        return torch.zeros_like(x).scatter(-1, x.argmin(-1, keepdim=True), g[..., None])

    outcome = quick(kernel(lambda x: x.amax(-1), backward), X)
    assert outcome.verdict == "fail" and not outcome.declaration


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


class Tagged(torch.Tensor):
    pass


VARIED = {
    "jagged": lambda _: torch.nested.nested_tensor([X[:3], X[3:]], layout=torch.jagged),
    "distributed": lambda mesh: distribute_tensor(X, mesh, [Shard(1)]),
    "tagged": lambda _: X.as_subclass(Tagged),
}


@pytest.mark.parametrize("make", VARIED.values(), ids=VARIED)
def test_the_values_of_a_subclass_are_varied_and_judged(make, group_of_one):
    example = make(group_of_one)

    def sine(x, is_wrong):
        assert type(x) is type(example)
        return wrong_if(is_wrong and x.shape[-1] > 32, x).sin()

    (result,) = assert_passes(quick(lambda x: sine(x, False), example)).results
    assert result.judged > 10 and not any("constant" in each for each in result.unreached)
    assert checks_failed(quick(lambda x: sine(x, True), example)) == {"gradient"}


def test_distributed_parameters_are_judged(group_of_one):
    class Wrong(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, wrong_if(True, self.weight), self.bias)

    right, wrong = (
        parallelize_module(kind(16, 6), group_of_one, ColwiseParallel())
        for kind in (nn.Linear, Wrong)
    )
    weight = right.weight
    assert_passes(quick(right, X))
    assert right.weight is weight and weight.grad is None
    assert [each.target for each in quick(wrong, X).findings] == ["self.weight"]


def test_a_collective_in_a_group_of_one_is_an_ordinary_call(group_of_one):
    def gathered(x):
        dist.all_gather([output := x.new_empty(x.shape)], x.contiguous())
        return output

    (result,) = assert_passes(quick(kernel(gathered, lambda g, _: g), X)).results
    assert "unchecked_shapes" not in result.rules
    assert checks_failed(quick(kernel(gathered, lambda g, _: 2 * g), X)) == {"gradient"}
    (result,) = assert_passes(quick(kernel(gathered, lambda g, _: g), X, isolate=True)).results
    assert "would not have its process group" in result.notes[-1]
