"""A check leaves its caller as it found it, within its budgets, and is repeatable."""

import copy
import random
from collections import deque
from types import SimpleNamespace

import hypothesis
import numpy as np
import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils.checkpoint import checkpoint

import conformance
from conformance.execution.isolation import SavedState, StackedActivations, isolated, objects_within
from tests.engine.kernels import assert_passes, quick, randn, sine, spy

X = randn(3, 5)


def test_tensors_modules_and_random_state_are_untouched():
    model = torch.nn.Sequential(
        torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.ReLU(True)
    )
    x, before, parameters = X.clone().requires_grad_(), copy.deepcopy(model), [*model.parameters()]
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    assert_passes(quick(model, x))
    assert torch.equal(x, X) and x.grad is None and x._version == 0
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True)
    )
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all()


def test_a_generator_and_a_captured_tensor_are_untouched():
    generator, weight = torch.Generator().manual_seed(1), randn(5).requires_grad_()
    state = generator.get_state()

    def noisy(x, generator):
        noise = torch.rand(x.shape, generator=generator).to(x)
        return checkpoint(torch.mul, x * noise, weight, use_reentrant=True)

    assert_passes(quick(noisy, X, generator))
    assert torch.equal(generator.get_state(), state) and weight.grad is None


def test_saved_state_restores_objects_bindings_and_tensors():
    cache = SimpleNamespace(keys=[X], layer=SimpleNamespace(length=1))
    holder, weight = SimpleNamespace(mean=X, calls=0), randn(5).requires_grad_()
    weight.grad, weight.main_grad = torch.ones(5), torch.zeros(5)
    keys, values, gradient = cache.keys, weight.detach().clone(), weight.grad
    with SavedState(objects_within({"past": cache}), holders=[holder], tensors=[weight]):
        assert weight.grad is None
        cache.keys.append(2 * X)
        cache.layer.length, cache.is_full = 2, True
        holder.mean, holder.calls = 2 * X, 1
        weight.data += 1
        weight.main_grad += 1
    assert cache.keys is keys and len(keys) == 1
    assert cache.layer.length == 1 and not hasattr(cache, "is_full")
    assert holder.mean is X and holder.calls == 1
    assert torch.equal(weight, values) and weight.grad is gradient and not weight.main_grad.any()


def test_frozen_containers_are_left_alone_and_nested_ones_are_restored():
    owner = SimpleNamespace(config=immutable_dict(a=1), sizes=immutable_list([2]))
    owner.past = {"keys": deque([3])}
    with SavedState([owner]):
        owner.past["keys"].append(X)
    assert (owner.config, owner.sizes, owner.past) == ({"a": 1}, [2], {"keys": deque([3])})


def test_constants_and_scratch_tensors_that_torch_cannot_compare_or_fill():
    missing = torch.tensor(torch.nan).expand(5)
    packed = torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    def kernel(x):
        scale = torch.empty_like(packed).view(torch.uint8).copy_(packed.view(torch.uint8)).sum()
        torch.zeros(4, dtype=packed.dtype).clone()
        return torch.where(missing.isnan(), scale * x.sin(), 0)

    assert_passes(quick(kernel, X))


def test_clearing_stacked_activations_does_not_hand_back_the_callers_own_state():
    module = torch.nn.Module()
    module.stack, module.steps, module.generator = [], torch.zeros(()), torch.Generator()
    steps, generator, stacked = module.steps, module.generator, StackedActivations([module])
    with isolated("cpu", [module]):
        assert not stacked.clear()
        module.stack.append(X)
        assert stacked.clear() and not module.stack
        assert module.steps is not steps and module.generator is not generator
    assert module.steps is steps and module.generator is generator


def test_it_works_where_gradients_are_off():
    with torch.inference_mode():
        assert_passes(quick(sine(), torch.randn(3, 5)))
        assert torch.is_inference_mode_enabled()
    with torch.no_grad():
        assert_passes(quick(sine(), X, reference=torch.sin))
        assert not torch.is_grad_enabled()


@hypothesis.settings(max_examples=1, deadline=None, database=None, derandomize=True)
@hypothesis.given(hypothesis.strategies.integers(2, 4))
def test_it_works_inside_a_property_test(rows):
    assert_passes(quick(sine(), randn(rows, 5)))


def test_the_seed_fixes_the_cases():
    first, again, other = (quick(sine(), X, seed=n).results[0].cases_digest for n in (1, 1, 2))
    assert first == again != other


def test_nothing_above_the_memory_budget_is_built():
    watched, calls = spy(torch.sin)
    outcome = assert_passes(conformance.check(watched, X, reference=torch.sin, memory_budget=2**16))
    assert 100 < max(x.numel() for (x,) in calls) <= 2**16 / 96
    assert any("budget" in note for note in outcome.notes)


def test_a_quadratic_kernel_stops_the_growth():
    watched, calls = spy(lambda x: (x[..., None] * x[..., None, :]).tanh().sum(-1))
    outcome = assert_passes(conformance.check(watched, randn(5)))
    assert 1000 < max(x.shape[-1] for (x,) in calls if x.ndim) < 5000
    assert any("grew to" in note for note in outcome.notes)


def test_huge_offsets_find_a_32_bit_index():
    def backward(g, x):
        if x.ndim == 2 and (len(x) - 1) * x.stride(0) >= 2**31:
            return g * x[:1].cos()
        return g * x.cos()

    example = X.bfloat16()
    assert_passes(quick(sine(backward), example, reference=torch.sin))
    outcome = quick(sine(backward), example, reference=torch.sin, huge_offsets=True)
    assert "2**31" in outcome.findings[0].message
