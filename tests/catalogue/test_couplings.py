import copy
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from conformance.devices import is_available
from reference_impls.couplings import (
    Adapted,
    ReversibleBlock,
    additive_coupling,
    additive_coupling_inverse,
    affine_adapter_naive,
    affine_adapter_sigmoid,
    affine_coupling,
    affine_coupling_inverse,
)
from reference_impls.couplings.declarations import forward_framework, inverse_framework

COUPLINGS = [additive_coupling, additive_coupling_inverse, affine_coupling, affine_coupling_inverse]
every_mode = pytest.mark.parametrize("mode", ["staged", "whole"])
every_coupling = pytest.mark.parametrize("coupling", COUPLINGS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def net(*extra, coupling=additive_coupling):
    module = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), *extra, nn.Tanh()).double()
    return Adapted(module) if "affine" in coupling.__name__ else module


def sample(device="cpu"):
    return torch.randn(3, 4, 5, dtype=torch.float64, device=device, requires_grad=True)


def size(tensor):
    return tensor.untyped_storage().nbytes()


def plain(coupling):
    return inverse_framework if "inverse" in coupling.__name__ else forward_framework


def results(function, x, modules, **options):
    """The output, the gradients and the buffers of a seeded call on copies of everything."""
    x, modules = copy.deepcopy((x, nn.ModuleList(modules)))
    torch.manual_seed(1)
    y = function(x, *modules, **options)
    y.backward(torch.linspace(-1, 2, y.numel()).view(y.shape).to(y))
    return y, x.grad, [each.grad for each in modules.parameters()], list(modules.buffers())


@every_mode
@every_coupling
@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * is_available("cuda"))
def test_dropout_and_batch_norm_replay(coupling, mode, device):
    modules = [net(nn.BatchNorm1d(2), nn.Dropout(), coupling=coupling).to(device) for _ in "fg"]
    x = sample(device)
    assert_close(results(coupling, x, modules, mode=mode), results(plain(coupling), x, modules))


@every_mode
def test_dropout_on_the_input_replays_whatever_its_strides(mode):
    x = torch.ones(8, 6, 4).permute(2, 1, 0).requires_grad_()
    additive_coupling(x, nn.Dropout(inplace=True), mode=mode).sum().backward()
    assert torch.equal(x, torch.ones(4, 6, 8))


@every_mode
def test_backward_leaves_the_random_stream_and_the_training_flags_alone(mode):
    x, f = sample(), net(nn.Dropout())
    before = x.detach().clone()
    y = additive_coupling(x, f, f, mode=mode)
    f.eval()
    torch.rand(3)
    state = torch.get_rng_state()
    y.sum().backward()
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(part.training for part in f.modules())
    assert_close(x, before)


@every_mode
def test_autocast_replays(mode):
    x = torch.randn(3, 4, 5, requires_grad=True)
    before = x.detach().clone()
    with torch.autocast("cpu", torch.bfloat16):
        y = additive_coupling(x, net().float(), net().float(), mode=mode)
    y.sum().backward()
    assert_close(x, before)


@every_mode
@every_coupling
def test_a_chain_frees_every_activation_and_unwinds(coupling, mode):
    modules = [net(coupling=coupling) for _ in range(8)]
    activations = []

    def chain(x, *modules, block):
        for f, g_net in zip(modules[::2], modules[1::2], strict=True):
            activations.append(x)
            x = block(x, f, g_net, mode=mode)
        assert [size(each) == 0 for each in activations[-4:]] == [block is coupling] * 4
        return x

    x = sample()
    expected = results(chain, x, modules, block=plain(coupling))
    assert_close(results(chain, x, modules, block=coupling), expected)
    assert_close(activations[4:], activations[:4])


def test_a_chain_releases_each_activation_as_backward_passes_it():
    x, storages, alive = sample(), [], []
    y = x * 1
    y.register_hook(lambda _: alive.extend(each() is not None for each in storages))
    for _ in range(4):
        y = additive_coupling(y, net())
        storages.append(weakref.ref(y.untyped_storage()))
    y.sum().backward()
    assert alive == [False, False, False, True]


@every_coupling
def test_only_the_output_and_the_parameters_are_saved(coupling):
    f, g_net, saved = net(coupling=coupling), net(coupling=coupling), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = coupling(sample(), f, g_net)
    expected = [y, *f.parameters(), *g_net.parameters()]
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in expected]


@every_coupling
@pytest.mark.parametrize(("mode", "count"), [("staged", 1), ("whole", 2)])
def test_calls_of_each_module_in_backward(coupling, mode, count):
    modules, calls = [net(coupling=coupling) for _ in "fg"], []
    y = coupling(sample(), *modules, mode=mode)
    for module in modules:
        module.register_forward_hook(lambda module, *_: calls.append(module))
    y.sum().backward()
    assert [calls.count(module) for module in modules] == [count, count]


def test_a_view_is_refilled_in_the_storage_that_its_base_and_an_earlier_node_share():
    x = sample()
    base = x.exp()
    y = additive_coupling(base.transpose(0, 2), net())
    assert size(base) == 0 and base.shape == x.shape
    (first,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert_close(base, x.exp())
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], first)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sample()[1:],
        lambda: sample()[:1].clone().expand(3, 4, 5),
        lambda: sample().as_strided((3, 4, 5), (1, 1, 1)),
        lambda: torch.from_numpy(np.ones((3, 4, 5))),
    ],
    ids=["slice", "expanded", "overlapping", "borrowed"],
)
def test_an_input_that_does_not_own_its_whole_storage_is_kept(make):
    x = make()
    before, nbytes = x.detach().clone(), size(x)
    y = additive_coupling(x, net(), net())
    assert size(x) == nbytes
    y.sum().backward()
    assert torch.equal(x, before)


@every_mode
@pytest.mark.parametrize("module", [nn.Identity(), nn.ReLU(inplace=True)])
def test_modules_that_return_their_input(module, mode):
    x, safe = sample(), nn.ReLU() if isinstance(module, nn.ReLU) else module
    got = results(additive_coupling, x, [module, module], mode=mode)
    assert_close(got, results(forward_framework, x, [safe, safe]))


@every_mode
def test_tied_unused_and_frozen_parameters(mode):
    f, g_net = net(), net()
    g_net[0].weight = f[0].weight
    g_net.unused = nn.Parameter(torch.ones(1))
    f[0].bias.requires_grad_(False)
    for x in (sample(), sample().detach()):
        got = results(additive_coupling, x, [f, g_net], mode=mode)
        assert_close(got, results(forward_framework, x, [f, g_net]))


def test_g_defaults_to_a_copy_of_f():
    x, f = sample(), net()
    *got, by_parameter, _ = results(additive_coupling, x, [f])
    *expected, both, _ = results(forward_framework, x, [f, copy.deepcopy(f)])
    assert_close((got, by_parameter), (expected, both[:2]))


@pytest.mark.parametrize(("affine", "mode"), list(itertools.product([0, 1], ["staged", "whole"])))
def test_a_block_inverts_itself_and_trains_its_copy(affine, mode):
    block = ReversibleBlock(Adapted(net()) if affine else net(), affine=affine, mode=mode)
    x = sample()
    assert_close(block.inverse(block(x.clone())), x)
    block(x).square().sum().backward()
    assert [each.grad.any() for each in block.parameters()] == [True] * 4


def test_adapters():
    h = torch.tensor([[1.0, -2.0, 3.0, 0.0]])
    assert_close(affine_adapter_naive(h), (h.exp(), h))
    s, t = affine_adapter_sigmoid(h)
    assert_close(s, torch.tensor([[0.5, 0.8807971]]))
    assert t.tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: additive_coupling(torch.ones(1, 3), nn.Tanh()), "odd channel count, 3"),
        (lambda: affine_adapter_sigmoid(torch.ones(1, 5)), "odd channel count, 5"),
        (lambda: additive_coupling(torch.ones(4), nn.Tanh()), r"axis 1, which shape \(4,\) lacks"),
        (lambda: additive_coupling(sample(), net(), mode="half"), "'staged' or 'whole'"),
        (lambda: additive_coupling(sample(), torch.tanh), "f must be an nn.Module"),
        (lambda: additive_coupling(sample() * 1j, net()), "real floating input"),
        (lambda: affine_coupling(sample(), net()), r"f must return a pair of tensors \(s, t\)"),
        (lambda: additive_coupling(sample(), net(), nn.Flatten()), "g_net must return the shape"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_refused_call_keeps_its_input():
    x = sample()
    with pytest.raises(TypeError):
        affine_coupling(x, net())
    assert size(x) == x.nbytes


def test_reading_freed_storage_raises():
    x = sample()
    y = additive_coupling(x, net())
    with pytest.raises(RuntimeError, match="freed by an earlier call"):
        additive_coupling(x, net())
    loss = y.sum()
    additive_coupling(y, net())
    with pytest.raises(RuntimeError, match="nothing has refilled it"):
        loss.backward()
