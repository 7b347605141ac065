"""The checks of the step itself: faulty loops, and ordinary ones that resemble them."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import conformance
from conformance.results import THE_STEP


def batch(rows=4):
    return torch.randn(rows, 8)


class Run:
    """A small model and its optimizer, with the pieces of a training loop."""

    def __init__(self):
        torch.manual_seed(0)
        self.trunk, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.model = nn.ModuleDict({"trunk": self.trunk, "head": self.head})
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)

    def hidden(self, x=None):
        return self.trunk(batch() if x is None else x).tanh()

    def loss(self, hidden=None):
        return self.head(self.hidden() if hidden is None else hidden).square().mean()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def pair(self):
        """An optimizer for each part, as a generator and its critic have."""
        if not hasattr(self, "both"):
            self.both = [torch.optim.Adam(each.parameters()) for each in (self.trunk, self.head)]
        return self.both


def audited(step, **options):
    run = Run()
    with conformance.record(run.model) as recording:
        for _ in range(3):
            step(run)
    (result,) = [e for e in recording.check(profile="quick", **options).results if e.op == THE_STEP]
    return result


def line_of(step, words):
    lines, first = inspect.getsourcelines(step)
    return f"test_step.py:{first + next(i for i, line in enumerate(lines[1:], 1) if words in line)}"


WRONG, RIGHT = {}, []


def wrong(check, target, words, at=None):
    return lambda step: WRONG.setdefault(step, (check, target, words, at))


def right(step):
    RIGHT.append(step)


@wrong("finite", "head.weight", "SqrtBackward0", at="sqrt")
def root_of_zero(run):
    loss = run.loss()
    loss = loss + (run.head.weight * 0).sum().sqrt()
    loss.backward()
    run.update()


@wrong("finite", "trunk.weight", "not finite")
def one_entry_of_many(run):
    run.loss().backward()
    run.trunk.weight.grad[3, 5] = torch.inf
    run.update()


@wrong("disconnected", "trunk.weight", "no gradient gets there", at="detach(")
def detached_trunk(run):
    logged = run.hidden().data.mean()
    hidden = run.hidden().detach()
    run.loss(hidden).backward()
    run.update()
    return logged


@wrong("disconnected", "trunk.weight", "no gradient gets there")
def reentrant_checkpoint_of_data(run):
    with pytest.warns(UserWarning):
        run.loss(checkpoint(run.hidden, batch(), use_reentrant=True)).backward()
    run.update()


@wrong("disconnected", "head.weight", "A term of the loss", at=".data")
def penalty_on_data(run):
    penalty = run.head.weight.data.square().sum()
    (run.loss() + 0.1 * penalty).mean().backward()
    run.update()


@wrong("disconnected", "trunk.weight", "A term of the loss", at="item")
def term_as_a_number(run):
    term = run.hidden().abs().mean().item()
    (run.loss() + term).backward()
    run.update()


@wrong("accumulation", "trunk.weight", "lacks 2 of its 3", at="zero_grad")
def cleared_between_micro_batches(run):
    for _ in range(3):
        run.optimizer.zero_grad(set_to_none=False)
        run.loss().backward()
    run.optimizer.step()


@wrong("accumulation", "trunk.weight", "cleared before", at="zero_grad")
def cleared_before_the_step(run):
    run.loss().backward()
    run.optimizer.zero_grad()
    run.optimizer.step()


@wrong("accumulation", "trunk.weight", "step before")
def never_cleared_with_one_batch(run):
    run.loss(run.hidden(torch.ones(4, 8))).backward()
    run.optimizer.step()


@wrong("accumulation", "trunk.weight", "step before")
def stale_behind_clipping(run):
    run.head.zero_grad()
    run.loss().backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.05)
    run.optimizer.step()


@wrong("accumulation", "head.bias", "factor of 0.5", at="div_")
def rescaled_before_clipping(run):
    run.loss().backward()
    run.head.bias.grad.div_(2)
    nn.utils.clip_grad_value_(run.model.parameters(), 0.01)
    run.update()


@wrong("accumulation", "head.weight", "the hook at")
def parameter_hook(run):
    with run.head.weight.register_hook(lambda gradient: gradient.clamp(min=0)):
        run.loss().backward()
    run.update()


@wrong("accumulation", "trunk.weight", "No optimizer ever uses", at="copy.deepcopy")
def backward_of_a_copy(run):
    copy.deepcopy(run.model).trunk(batch()).sum().backward()
    run.loss().backward()
    run.update()


@wrong("accumulation", "head.weight", "another optimizer")
def critic_keeps_its_generators_gradient(run):
    generator, critic = run.pair()
    run.model.zero_grad()
    (-run.loss()).backward()
    generator.step()
    run.loss(run.hidden().detach()).backward()
    critic.step()


@wrong("saved", "overwrite", "TanhBackward0")
def overwritten_activation(run):
    hidden = run.hidden()
    loss = hidden.sum() + run.loss()
    hidden.data.mul_(2)
    loss.backward()
    run.update()


def noisy_checkpoint(run, is_reentrant):
    def layer(x):
        return F.dropout(run.hidden(x), 0.5)

    x = batch().requires_grad_()
    run.loss(checkpoint(layer, x, use_reentrant=is_reentrant, preserve_rng_state=False)).backward()
    run.update()


@wrong("saved", "checkpoint", "recomputation")
def other_mask(run):
    noisy_checkpoint(run, False)


@wrong("saved", "checkpoint", "recomputation")
def other_mask_when_reentrant(run):
    noisy_checkpoint(run, True)


@wrong("hook", "test_step.py", "changes a gradient", at="register_hook")
def activation_hook(run):
    hidden = run.hidden()
    hidden.register_hook(lambda gradient: -gradient)
    run.loss(hidden).backward()
    run.update()


@wrong("hook", "test_step.py", "changes a gradient", at="register_hook")
def hook_on_one_row_of_many(run):
    hidden = run.hidden(batch(4096))
    hidden.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(1), 0))
    run.loss(hidden).backward()
    run.update()


def entropies(run, loss):
    for target in ([1, 2, 3, 4], [5, -100, -100, -100]):
        loss(run.head(run.hidden()), torch.tensor(target)).backward()
    run.update()


@wrong("token_weights", "cross entropy", "4 times as much in a micro-batch of 1")
def mean_of_means(run):
    entropies(run, nn.CrossEntropyLoss())


@wrong("token_weights", "cross entropy", "4 times")
def masked_mean_by_hand(run):
    entropies(run, lambda x, y: F.cross_entropy(x, y, reduction="none").sum() / (y >= 0).sum())


@pytest.mark.parametrize("step", WRONG, ids=lambda step: step.__name__)
def test_a_fault_names_its_parameter_and_line(step):
    check, target, words, at = WRONG[step]
    result = audited(step)
    (finding,) = result.findings
    assert (finding.check, words in finding.message) == (check, True), str(result)
    assert target in finding.target or finding.target.endswith("bias"), str(result)
    assert finding.code == line_of(step, at) if at else finding.code, str(result)


@right
def sum_over_the_tokens_of_the_step(run):
    entropies(run, lambda x, y: F.cross_entropy(x, y, reduction="sum") / 5)


@right
def tokens_with_advantages(run):
    entropies(run, lambda x, y: (F.cross_entropy(x, y, reduction="none") * torch.randn(4)).mean())


@right
def clipping_by_group_and_by_value(run):
    for _ in range(2):
        run.loss().backward()
    nn.utils.clip_grad_norm_(run.head.parameters(), 1e-4)
    nn.utils.clip_grad_value_(run.trunk.parameters(), 1e-3)
    for parameter in run.model.parameters():
        parameter.grad /= 2
    run.update()


@right
def generator_and_critic(run):
    generator, critic = run.pair()
    fake = run.hidden()
    critic.zero_grad()
    real = batch().requires_grad_()
    (slope,) = torch.autograd.grad(run.head(real).tanh().sum(), real, create_graph=True)
    (run.loss(fake.detach()) - run.loss(real) + slope.norm()).backward()
    critic.step()
    generator.zero_grad()
    (-run.loss(fake)).backward()
    generator.step()


@right
def optimizers_at_two_paces(run):
    fast, slow = run.pair()
    for _ in range(2):
        run.loss().backward()
        fast.step()
        fast.zero_grad()
    slow.step()
    slow.zero_grad()


@right
def teacher_and_idle_expert(run):
    teacher = copy.deepcopy(run.trunk)
    with torch.no_grad():
        target = teacher(batch())
    (F.mse_loss(run.hidden(), target) + target.mean()).backward()
    run.update()


@right
def gradient_without_its_value(run):
    balance = run.hidden().abs().mean()
    (run.loss() + 0.1 * balance - 0.1 * balance.detach()).backward()
    run.update()


@right
def adversarial_examples(run):
    x = batch().requires_grad_()
    run.loss(run.hidden(x)).backward()
    run.optimizer.zero_grad()
    run.loss(run.hidden(x.detach() + 0.1 * x.grad.sign())).backward()
    run.update()


@right
def batch_norm_twice_and_under_checkpoints(run):
    norm = nn.BatchNorm1d(8, affine=False)
    hidden = norm(run.hidden()) + norm(run.hidden())
    for is_reentrant in (False, True):
        hidden = checkpoint(
            lambda x: F.dropout(norm(run.hidden(x))), hidden, use_reentrant=is_reentrant
        )
    run.loss(hidden).backward()
    run.update()


@right
def loss_on_forces_alone(run):
    x = batch().requires_grad_()
    (forces,) = torch.autograd.grad(run.head(run.hidden(x)).sum(), x, create_graph=True)
    forces.square().mean().backward()
    run.update()


@right
def parameter_that_gives_only_its_shape_and_dtype(run):
    hidden, _ = torch.broadcast_tensors(run.hidden().type_as(run.head.weight), run.head.bias)
    hidden.square().mean().backward()
    run.update()


@right
def closures(run):
    def closure():
        run.model.zero_grad()
        (loss := run.loss(run.hidden(torch.ones(4, 8)))).backward()
        return loss

    torch.optim.LBFGS(run.model.parameters(), max_iter=3).step(closure)


def with_scaler(run, fused):
    if not hasattr(run, "scaler"):
        run.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100, backoff_factor=2.0**-60)
        run.optimizer = torch.optim.SGD(run.model.parameters(), 1e-20, fused=fused)
    for factor in (2.0**40, 1):
        run.scaler.scale(run.loss() * factor).backward()
    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.optimizer.zero_grad()


@right
def step_that_a_scaler_skips(run):
    with_scaler(run, fused=False)


@right
def step_that_a_fused_optimizer_skips(run):
    with_scaler(run, fused=True)


@right
def bfloat16_with_many_micro_batches(run):
    run.model.bfloat16()
    for _ in range(16):
        run.loss(run.hidden(batch().bfloat16())).backward()
    run.update()


@right
def hooks_that_only_look_and_transforms(run):
    hidden, norms = run.hidden(), []
    hidden.register_hook(lambda gradient: norms.append(gradient.norm()))
    slope = torch.func.grad(lambda x: x.sin().sum())(batch())
    run.loss(hidden * slope).backward()
    run.update()


@pytest.mark.parametrize("step", RIGHT, ids=lambda step: step.__name__)
def test_an_ordinary_loop_passes(step):
    result = audited(step)
    assert result.verdict == "pass" and result.counts["parameter"] >= 2, str(result)


def test_an_offer_is_taken_under_the_name_of_the_step():
    (step,) = [each for each in WRONG if each.__name__ == "mean_of_means"]
    (finding,) = audited(step).findings
    result = audited(step, declarations={THE_STEP: finding.declaration})
    assert result.verdict == "pass" and result.waived


def test_remarks_fail_nothing():
    def step(run):
        run.optimizer = torch.optim.SGD(run.head.parameters())
        for _ in range(4):
            scores = run.head(run.hidden())
            F.cross_entropy(scores - scores.detach().max(), torch.arange(4)).backward()
        run.update()

    result = audited(step)
    assert result.verdict == "pass"
    for words in ("add up to 4, not 1", "`trunk.weight` and `trunk.bias` got", "detached at"):
        assert words in str(result)


def test_a_scaler_that_skips_every_step_is_no_pass():
    def step(run):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(run.loss() + (run.head.weight * 0).sum().sqrt()).backward()
        scaler.step(run.optimizer)
        run.optimizer.zero_grad()

    result = audited(step)
    assert result.verdict == "inconclusive" and "skipped every step" in str(result)


def test_a_trained_parameter_that_nothing_reaches_is_a_remark():
    def step(run):
        run.loss(torch.from_numpy(2 * run.hidden().detach().numpy())).backward()
        run.update()

    assert "No gradient reached `trunk.weight`" in audited(step).remarks[0]


def test_gradients_that_are_copied_to_other_weights_are_listed():
    def step(run):
        masters = [each.detach().double().requires_grad_() for each in run.model.parameters()]
        run.loss().backward()
        for master, parameter in zip(masters, run.model.parameters(), strict=True):
            master.grad = parameter.grad.double()
        torch.optim.SGD(masters).step()

    assert "has set itself" in str(audited(step)) and not audited(step).findings


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_may_be_torchscript_and_begin_on_the_meta_device():
    with conformance.record() as recording:
        model = nn.Sequential(nn.Linear(8, 8, device="meta"), nn.SiLU(), nn.Tanh())
        model(batch().to("meta")).sum().backward()
        model.zero_grad()
        model.to_empty(device="cpu")[0].reset_parameters()
        for compiled in (torch.jit.script(model), torch.jit.trace(model, batch())):
            for _ in range(3):  # TorchScript fuses its graph only after some calls
                compiled(batch()).sum().backward()
    assert recording.check(profile="quick").verdict == "pass"


def test_autograds_own_check_of_versions_still_raises():
    with conformance.record(), pytest.raises(RuntimeError, match="modified by an inplace"):
        Run().hidden().mul_(2).sum().backward()
