import copy
import logging
import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from conformance.errors import UsageError
from reference_impls import models
from reference_impls.models import (
    ARCHITECTURES,
    AveragePool,
    BatchNorm,
    Branches,
    Checkpoint,
    Convolution,
    DenseLayer,
    Identity,
    Join,
    Linear,
    ModelOptions,
    ReLU,
    Sequential,
    buffer_clashes,
    format_branch_tree,
    gradient_mismatches,
    optimize_memory,
    scratch_bytes,
    setup_model,
    share_grad_input,
    share_prev_output,
    sharing_key,
    tagged,
)
from reference_impls.models.scratch import buffered_layers

SMALL = {"depth": 3, "width": 2}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def images(channels=3, side=5, dtype=torch.float32):
    return torch.randn(2, channels, side, side, dtype=dtype)


def shared(model, share=share_grad_input):
    model = copy.deepcopy(model)
    share(model)
    return model


def random_network(rng, depth=3):
    """Any nesting of the layers, from two channels to two."""
    kinds = [ReLU, Identity, lambda: BatchNorm(2), lambda: Convolution(2, 2)]
    if depth == 0:
        return rng.choice(kinds)()
    if rng.random() < 0.15:
        return Sequential(DenseLayer(2, 1), DenseLayer(3, 2), Join(), Convolution(5, 2))
    children = [random_network(rng, rng.randrange(depth)) for _ in range(rng.randint(2, 3))]
    return rng.choice([Sequential, Sequential, Branches])(*children)


def train(model, batches):
    for x in batches:
        model.zero_grad()
        model.backward(x, model(x))
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


@pytest.mark.parametrize(
    ("children", "middle"),
    [
        ([], []),
        (["A\na2"], ["    |`-> (0): A", "         a2"]),
        (
            ["A\na2", "B\nb2"],
            ["    |`-> (0): A", "    |    a2", "    |`-> (1): B", "         b2"],
        ),
    ],
)
def test_branch_tree(children, middle):
    lines = ["Concat {", "  input", *middle, "     +. -> output", "}"]
    assert format_branch_tree("Concat", children) == "\n".join(lines)


def test_nested_branches_print_as_a_tree():
    assert str(Branches(Branches(ReLU()), Identity())).split("\n") == [
        "Branches {",
        "  input",
        "    |`-> (0): Branches {",
        "    |      input",
        "    |        |`-> (0): ReLU()",
        "    |         +. -> output",
        "    |    }",
        "    |`-> (1): Identity()",
        "     +. -> output",
        "}",
    ]


def test_sharing_key():
    assert sharing_key(ReLU()) == "ReLU"
    assert sharing_key(tagged(BatchNorm(1), "last")) == "BatchNorm:last"


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("two_passes", [False, True])
def test_explicit_backward_agrees_with_autograd(training, two_passes):
    def by_autograd(layer, x):
        if isinstance(layer, DenseLayer):  # Its scratch is written with `out=`.
            pieces = x if isinstance(x, list) else [x]
            return [*pieces, by_autograd(*layer, torch.cat(pieces, 1))]
        if isinstance(layer, Branches):
            return sum(by_autograd(child, x) for child in layer)
        if not isinstance(layer, Sequential):
            return layer(x)
        for child in layer:
            x = by_autograd(child, x)
        return x

    for seed in range(8):
        body = random_network(random.Random(seed))
        model = Sequential(body, AveragePool(), Linear(2, 3)).double().train(training)
        for tensor in model.state_dict().values():
            tensor += torch.rand_like(tensor) / 2
        x, grad = images(2, dtype=torch.float64), torch.randn(2, 3, dtype=torch.float64)
        twin, leaf = copy.deepcopy(model).requires_grad_(), x.clone().requires_grad_()
        by_autograd(twin, leaf).backward(grad)
        model(x)
        if two_passes:
            grad_input = model.update_grad_input(x, grad)
            model.acc_grad_parameters(x, grad, 0.5)
        else:
            grad_input = model.backward(x, grad, 0.5)
        torch.testing.assert_close(grad_input, leaf.grad)
        torch.testing.assert_close(
            [each.grad for each in model.parameters()],
            [each.grad / 2 for each in twin.parameters()],
        )


def test_containers_name_their_misuse():
    layer, x = ReLU(), images()
    with pytest.raises(ValueError, match="appears twice"):
        Sequential(layer, layer)
    with pytest.raises(ValueError, match="appears twice"):
        Sequential(layer, Sequential(layer))
    with pytest.raises(RuntimeError, match="forward first"):
        Sequential(layer).backward(x, x)
    with pytest.raises(RuntimeError, match="update_grad_input before"):
        Sequential(layer).acc_grad_parameters(x, x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("net_type", ARCHITECTURES)
@pytest.mark.parametrize("way", ["by key", "by lifetime"])
def test_sharing_saves_memory_and_keeps_the_gradients(net_type, way, dtype):
    baseline, x = ARCHITECTURES[net_type](5, 2, 4).to(dtype), images(dtype=dtype)
    if way == "by key":
        model = shared(shared(baseline), share_prev_output)
    else:
        model = shared(baseline, lambda model: optimize_memory(model, x))
    assert buffer_clashes(model, x) == []
    for side in (7, 3):  # The storages grow, and are then larger than needed.
        batch = images(side=side, dtype=dtype)
        assert gradient_mismatches(model, baseline, batch) == []
        train(model, [batch])
        train(baseline, [batch])
    assert scratch_bytes(model) < scratch_bytes(baseline) * 0.6


def test_one_key_is_one_growing_storage_from_offset_zero():
    small, large, other = ReLU(), ReLU(), tagged(ReLU(), "other")
    share_grad_input(Sequential(small, Identity(), large, other))
    first, second, third = (
        layer.update_grad_input(torch.ones(size), torch.ones(size))
        for layer, size in [(small, 2), (large, 100), (other, 2)]
    )
    assert first.data_ptr() == second.data_ptr() != third.data_ptr()
    assert first.storage_offset() == second.storage_offset() == 0
    assert first.untyped_storage().nbytes() == second.nbytes


def test_branches_alternate_between_two_storages():
    blocks = [Branches(ReLU(), Identity()) for _ in range(4)]
    share_grad_input(Sequential(*blocks))
    a, b, c, d = (block.grad_input for block in blocks)
    assert a is c and b is d and a is not b


@pytest.mark.parametrize(
    ("layers", "clash", "wrong"),
    [
        pytest.param(
            lambda: [Convolution(2, 2), Convolution(2, 2)], ("1", "0"), ["0.weight"], id="adjacent"
        ),
        pytest.param(
            lambda: [Convolution(2, 5), Convolution(5, 1)], ("1", "0"), ["0.weight"], id="sizes"
        ),
        pytest.param(
            lambda: [Branches(Sequential(ReLU(), Convolution(2, 2)), Identity()), ReLU()],
            ("1", "0.0.0"),
            ["input"],
            id="residual",
        ),
    ],
)
def test_a_clash_is_caught_and_a_tag_separates_it(layers, clash, wrong):
    baseline, x = Sequential(*layers()), images(2)
    assert buffer_clashes(shared(baseline), x) == [clash]
    assert gradient_mismatches(shared(baseline), baseline, x) == wrong
    tagged(baseline.get_submodule(clash[0]), "apart")
    assert buffer_clashes(shared(baseline), x) == []
    assert gradient_mismatches(shared(baseline), baseline, x) == []


def test_sharing_needs_each_layer_to_accumulate_before_the_backward_moves_on():
    baseline, x = models.resnet(2, 2, 4), images()
    model = shared(baseline)
    for each in (model, baseline):
        grad = each(x)
        each.update_grad_input(x, grad)
        each.acc_grad_parameters(x, grad)
    pairs = zip(model.parameters(), baseline.parameters(), strict=True)
    assert not all(torch.equal(one.grad, other.grad) for one, other in pairs)


def test_any_network_keeps_its_gradients_unless_a_clash_is_reported():
    broken = 0
    for seed in range(40):
        baseline, x = random_network(random.Random(seed)), images(2)
        optimized = copy.deepcopy(baseline)
        optimize_memory(optimized, torch.zeros(4, 2, 3, 3))
        share_prev_output(optimized)
        assert buffer_clashes(optimized, x) == [], seed
        for training in (True, False):
            assert not gradient_mismatches(optimized.train(training), baseline.train(training), x)
        if gradient_mismatches(shared(baseline), baseline, x):
            broken += 1
            assert buffer_clashes(shared(baseline), x), seed
    assert 5 <= broken <= 35


def test_dense_layers_must_rebuild_their_shared_input(monkeypatch):
    baseline, x = models.densenet(3, 2, 4), images()
    model = shared(baseline, share_prev_output)
    assert len({each.joined_input for each in model if isinstance(each, DenseLayer)}) == 1
    assert gradient_mismatches(model, baseline, x) == []
    join = DenseLayer._join

    def join_once(layer, features):
        if not hasattr(layer, "joined"):
            layer.joined = join(layer, features)
        return layer.joined

    monkeypatch.setattr(DenseLayer, "_join", join_once)
    assert "input" in gradient_mismatches(model, baseline, x)


def test_optimizing_leaves_the_model_as_it_was():
    model = models.resnet(2, 2, 4).eval()
    before = copy.deepcopy(model.state_dict())
    optimize_memory(model, images())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("net_type", ARCHITECTURES)
@pytest.mark.parametrize("memory_level", [0, 1, 2])
def test_a_resumed_model_goes_on_as_the_uninterrupted_one(net_type, memory_level, tmp_path):
    options = ModelOptions(net_type, **SMALL, dtype=torch.float64, resume=tmp_path)
    batches = [images(dtype=torch.float64) for _ in range(5)]
    uninterrupted = setup_model(options).model
    train(uninterrupted, batches[:2])
    torch.save(uninterrupted.state_dict(), tmp_path / "2.pt")
    resumed = setup_model(replace(options, memory_level=memory_level), Checkpoint("2.pt")).model
    for model in (uninterrupted, resumed):
        train(model, batches[2:4])
    for training in (True, False):  # Only evaluation reads the running statistics.
        pair = resumed.train(training), uninterrupted.train(training)
        assert gradient_mismatches(*pair, batches[4]) == []
    assert gradient_mismatches(setup_model(options).model, uninterrupted, batches[4])


def test_a_checkpoint_comes_before_retrain_and_the_file_is_reported(tmp_path, caplog):
    options = ModelOptions("resnet", **SMALL, resume=tmp_path)
    states = {}
    for name in ("checkpoint.pt", "retrain.pt"):
        model, loaded_from = setup_model(options)
        assert loaded_from is None
        states[name] = model.state_dict()
        torch.save(states[name], tmp_path / name)
    options = replace(options, retrain=tmp_path / "retrain.pt")
    for name, checkpoint in {
        "checkpoint.pt": Checkpoint("checkpoint.pt"),
        "retrain.pt": None,
    }.items():
        with caplog.at_level(logging.INFO):
            model, loaded_from = setup_model(options, checkpoint)
        assert loaded_from == tmp_path / name
        assert name in caplog.messages[-1]
        torch.testing.assert_close(model.state_dict(), states[name])


def test_a_torch_model_loads_by_position_into_a_wrapped_one(tmp_path, monkeypatch):
    source = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2))
    source(images())
    torch.save(source.state_dict(), tmp_path / "torch.pt")
    monkeypatch.setitem(
        ARCHITECTURES,
        "wrapped",
        lambda *_: nn.DataParallel(Sequential(Convolution(3, 2), BatchNorm(2))),
    )
    options = ModelOptions("wrapped", retrain=tmp_path / "torch.pt", dtype=torch.float64)
    model, x = setup_model(options).model, images(dtype=torch.float64)
    assert isinstance(model, Sequential)
    torch.testing.assert_close(model.eval()(x), source.double().eval()(x))


@pytest.mark.parametrize(
    ("settings", "side", "by_key"),
    [
        ({}, None, False),
        ({"optnet": True}, 32, False),
        ({"memory_level": 1, "dataset": "imagenet"}, 224, False),
        ({"share_grad_input": True}, None, True),
        ({"memory_level": 3}, None, True),
        ({"memory_level": 2, "optnet": True}, 32, True),
    ],
)
def test_the_options_choose_the_sharing(settings, side, by_key, monkeypatch):
    samples = []
    monkeypatch.setattr(models.loading, "optimize_memory", lambda _, x: samples.append(x))
    model = setup_model(ModelOptions("densenet", **SMALL, **settings)).model
    torch.testing.assert_close(samples, [torch.zeros(4, 3, side, side)] if side else [])
    layers = buffered_layers(model).values()
    keys = set(map(sharing_key, layers))
    assert len({layer.grad_input for layer in layers}) == len(keys if by_key else layers)
    joined = {each.joined_input for each in model if isinstance(each, DenseLayer)}
    assert len(joined) == (1 if by_key else SMALL["depth"])


def test_a_missing_file_is_named(tmp_path):
    options = ModelOptions("resnet", resume=tmp_path, retrain=tmp_path / "start.pt")
    with pytest.raises(FileNotFoundError, match=r"gone\.pt"):
        setup_model(options, Checkpoint("gone.pt"))
    with pytest.raises(FileNotFoundError, match=r"start\.pt"):
        setup_model(options)
    with pytest.raises(UsageError, match="needs a resume directory"):
        setup_model(ModelOptions("resnet"), Checkpoint("gone.pt"))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (lambda: models.resnet(2, 2, 10).state_dict(), "has 17 parameters, the model 23"),
        (lambda: models.resnet(3, 4, 10).state_dict(), r"0\.weight has shape \(4, 3, 3, 3\)"),
        (lambda: dict(models.resnet(3, 2, 10).named_parameters()), "has 0 running means"),
        (lambda: models.resnet(3, 2, 10), "not a file of tensors alone"),
        (lambda: {"epoch": 3}, "not a state_dict"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(contents, cause, tmp_path):
    torch.save(contents(), tmp_path / "model.pt")
    with pytest.raises(UsageError, match=rf"model\.pt.*{cause}"):
        setup_model(ModelOptions("resnet", **SMALL, retrain=tmp_path / "model.pt"))


def test_a_truncated_file_is_refused(tmp_path):
    path = tmp_path / "model.pt"
    torch.save(models.resnet(3, 2, 10).state_dict(), path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UsageError, match=r"cannot read .*model\.pt"):
        setup_model(ModelOptions("resnet", **SMALL, retrain=path))


@pytest.mark.parametrize("settings", [{"net_type": "vgg"}, {"dataset": "mnist"}, {"depth": 0}])
def test_a_bad_option_is_named(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        ModelOptions(**{"net_type": "resnet"} | settings)
