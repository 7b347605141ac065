"""What an audit makes of the recorded calls."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import conformance
from conformance.audit.declaration_text import parse_declaration
from conformance.explain.declarations import source
from tests.audit.forking import printed_by, run_script
from tests.audit.steps import (
    Layer,
    Round,
    Sine,
    audit,
    bad_sine,
    model_of,
    modules,
    sine,
    step,
    verdicts,
)
from tests.engine.kernels import kernel, randn


def checks(result):
    return [(each.check, each.in_step) for each in result.findings]


def test_a_fault_names_its_kernel_line_and_module():
    results = audit(model_of(sine, bad_sine, sine))
    assert verdicts(results) == {"BadSine": "fail", "Sine": "pass"}
    line = bad_sine.__self__.backward.__code__.co_firstlineno
    assert results["BadSine"].locations == [f"1 steps.py:{line}"]
    assert "wrong in your step" in results["BadSine"].findings[0].message
    assert "wrong in: layer 1" in str(results["BadSine"])


def test_a_fault_that_the_step_does_not_reach_says_so():
    at_odd_widths = kernel(torch.sin, lambda g, x: g * x.cos() * (1 + x.shape[-1] % 2))
    (result,) = audit(model_of(at_odd_widths)).values()
    assert "wrong on other inputs" in result.findings[0].message
    assert checks(result) == [("gradient", False)] and not result.faulty_locations


def test_a_fault_below_the_noise_of_half_precision_is_still_in_the_step():
    def backward(g, x):
        return g * x.cos() * (1 + 4 / max(x.shape[-1], 1))

    with conformance.record() as recording:
        x = randn(2, 400, dtype=torch.bfloat16).requires_grad_()
        kernel(torch.sin, backward)(x).square().sum().backward()
    assert [each.in_step for each in recording.check(profile="quick").findings] == [True]


def test_the_real_cotangent_is_used():
    clips_tiny = kernel(torch.sin, lambda g, x: g * x.cos() * (g.abs() > 1e-20))
    with conformance.record() as recording:
        (clips_tiny(randn(4, 6).requires_grad_()).sum() * 1e-21).backward()
    assert [each.in_step for each in recording.check(profile="quick").findings] == [True]


@pytest.mark.parametrize(
    "change", [lambda x: x.abs() * -1, lambda x: x.abs() * 300, lambda x: x[:2]]
)
def test_a_late_call_with_other_signs_magnitudes_or_shapes_is_kept(change):
    def backward(g, x):
        return g * x.cos() * (1.1 if x.min() < 0 or x.max() > 50 or len(x) == 2 else 1)

    fn = kernel(torch.sin, backward)
    usual, odd = lambda x: fn(x.abs() + 0.1), lambda x: fn(change(x.abs() + 0.1)).sum()
    (result,) = audit(model_of(*[usual] * 6, odd, usual)).values()
    assert result.findings[0].in_step and modules(result)[0] == "6"
    assert result.faulty_locations == 1 and len(result.locations) == 8


def test_each_option_is_judged_on_its_own_call():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            return x * scale

        @staticmethod
        def backward(ctx, g):
            return g * 2, None

    layers = (lambda x, s=scale: Scaled.apply(x, s) for scale in (2.0, 2.0, 3.0))
    (result,) = audit(model_of(*layers)).values()
    assert checks(result) == [("gradient", True)] and modules(result)[0] == "2"


def test_equal_extents_stay_equal():
    def picked(x, index):
        return x.gather(1, index[:, None])  # it takes too few indices without a word

    def of_picked(g, x, index):
        return torch.zeros_like(x).scatter(
            1, index[:, None].expand(len(x), 1), g.expand(len(x), 1)
        ), None

    x, index = randn(4, 6).requires_grad_(), torch.tensor([0, 5, 2, 2])
    with conformance.record() as recording:
        kernel(picked, of_picked)(x, index).square().sum().backward()
    assert recording.check(profile="quick").verdict == "pass"


@pytest.mark.parametrize(("exponents", "verdict"), [((2.0, 3.0), "pass"), ((2.0, 0.5), "fail")])
def test_a_positive_constant_takes_only_the_values_that_the_calls_gave_it(exponents, verdict):
    power = kernel(
        lambda x, p: x.exp() ** p, lambda g, x, p: (g * x.exp() ** p * p.clamp(min=1), None)
    )
    layers = (lambda x, p=each: power(x.tanh(), torch.tensor(p)) / 9 for each in exponents)
    assert verdicts(audit(model_of(*layers))) == {"Kernel": verdict}


def test_a_call_that_resolves_nothing_spoils_no_pass_and_makes_none():
    softmax = kernel(
        lambda x: x.softmax(-1),
        lambda g, x: (g - (g * x.softmax(-1)).sum(-1, keepdim=True)) * x.softmax(-1),
    )
    single = lambda x: softmax(x[..., None]).sum(-1)  # noqa: E731
    domain = {"Kernel": {"domain": conformance.Domain(arg0="... 1")}}
    assert audit(model_of(single), declarations=domain)["Kernel"].verdict == "inconclusive"
    assert audit(model_of(single, softmax))["Kernel"].verdict == "pass"


class Careful(Sine):
    """It saves a tensor that its backward does not read."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone(), x)
        return x.sin()


def then_overwritten(fn):
    def layer(x):
        y = fn(x)
        x.data.mul_(2)
        return y

    return layer


@pytest.mark.parametrize("position", [0, 9])
def test_a_saved_tensor_that_is_overwritten_is_found_in_any_layer(position):
    layers = [lambda x: sine(x.tanh())] * 10
    layers[position] = lambda x: then_overwritten(sine)(x.tanh() + 0)
    results = audit(model_of(*layers))
    assert verdicts(results) == {"Sine": "fail", "Layer": "skipped"}
    assert checks(results["Sine"]) == [("context", True)]
    assert modules(results["Sine"])[0] == str(position)
    assert "ctx.saved_tensors[0]" in results["Sine"].findings[0].message


def test_overwriting_what_the_backward_does_not_read_is_no_fault():
    assert audit(model_of(then_overwritten(Careful.apply)))["Careful"].verdict == "pass"


def test_state_that_changes_between_forward_and_backward_is_found():
    scale = [2.0]
    fn = kernel(lambda x: x * scale[0], lambda g, x: g * scale[0])
    with conformance.record() as recording:
        y = fn(randn(4, 6).requires_grad_())
        scale[0] = 2.1
        y.square().sum().backward()
        scale[0] = 2.0
    (finding,) = recording.check(profile="quick").findings
    assert finding.check == "context" and "same call alone" in finding.message


def test_random_kernels_and_moved_weights_raise_no_alarm():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = torch.rand_like(x) > 0.5
            return x * ctx.mask

        @staticmethod
        def backward(ctx, g):
            return g * ctx.mask

    product, weight = kernel(torch.mul, lambda g, x, w: (g * w, g * x)), randn(4, 6)

    def run(model):
        step(model)
        weight.add_(1)

    results = audit(model_of(Noisy.apply, lambda x: product(x, weight)), run)
    assert verdicts(results) == {"Noisy": "pass", "Kernel": "pass"}


@pytest.mark.parametrize("is_shared", [True, False])
def test_an_overwritten_cotangent_harms_the_step_only_where_it_is_shared(is_shared):
    in_place = kernel(torch.sin, lambda g, x: g.mul_(x.cos()))
    with conformance.record() as recording:
        x = randn(4, 6).requires_grad_()
        skip = x.tanh().view(6, 4).view(4, 6)
        (torch.add if is_shared else torch.mul)(skip, in_place(x)).square().sum().backward()
    (result,) = recording.check(profile="quick").results
    assert checks(result) == [("context", True)] * is_shared
    assert result.waived[0].check == "mutation"
    assert ["overwrites" in remark for remark in result.remarks] == ([] if is_shared else [True])
    assert recording.check(profile="quick", strict=True).verdict == "fail"


def as_if_contiguous(g, x):
    is_dense = 0 not in g.stride()
    return x.cos() * (g.as_strided(g.shape, torch.empty(g.shape).stride()) if is_dense else g)


@pytest.mark.parametrize(
    ("is_transposed", "steps", "found"),
    [(False, 1, []), (True, 1, [("layout", False)]), (True, 2, [("layout", True)])],
)
def test_a_layout_fault_is_harmless_only_if_no_call_has_another_layout(is_transposed, steps, found):
    fn, x = kernel(torch.sin, as_if_contiguous), randn(6, 6).requires_grad_()
    with conformance.record() as recording:
        for _ in range(steps):
            first, second = fn(x), fn(x)
            second = second.T.contiguous() if is_transposed else second
            (first * second).sum().backward()
    assert checks(recording.check(profile="quick").results[0]) == found


def test_a_gradient_that_is_wrong_now_and_then_is_no_remark():
    tuned = {(4, 6)}

    def backward(g, x):
        factor = 1 if x.shape in tuned else 1.5
        tuned.add(x.shape)
        return g * x.cos() * factor

    assert checks(audit(model_of(kernel(torch.sin, backward)))["Kernel"]) == [("state", False)]


def scaling_its_input(x):
    return x.data.mul_(2).clone()


@pytest.mark.parametrize(
    ("layer", "verdict"),
    [
        (lambda fn, x: fn(x + 1), "pass"),
        (lambda fn, x: fn(y := x + 1) + y, "fail"),
        (lambda fn, x: x + fn(nn.Parameter(randn(6)).view(1, 6)), "fail"),
    ],
    ids=["needed by nothing", "read again", "a parameter"],
)
def test_an_overwritten_input_fails_only_if_something_needs_it(layer, verdict):
    doubling = kernel(scaling_its_input, lambda g, x: 2 * g)
    assert audit(model_of(lambda x: layer(doubling, x)))["Kernel"].verdict == verdict


def test_an_overwrite_in_a_backward_fails_the_step_if_another_backward_reads_it():
    reusing = kernel(torch.square, lambda g, x: x.data.mul_(2 * g))
    results = audit(model_of(lambda x: reusing(x.tanh())))
    assert [each.check for each in results["the step"].findings] == ["saved"]


def test_a_wrong_formula_does_not_hide_behind_a_harmless_overwrite():
    reusing = kernel(torch.square, lambda g, x: x.data.mul_(2.1 * g))
    assert ("gradient", True) in checks(audit(model_of(reusing))["Kernel"])


def test_an_identity_that_injects_a_gradient_is_offered_its_surrogate():
    class Balancing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, loss):
            return x

        @staticmethod
        def backward(ctx, g):
            return g, g.new_ones(())

    model = model_of(lambda x: Balancing.apply(x, x.square().mean()))
    (finding,) = audit(model)["Balancing"].findings
    assert finding.declaration == 'surrogate=["loss"]', finding
    declared = audit(model, declarations={"Balancing": finding.declaration})
    assert declared["Balancing"].verdict == "pass"


def doubled_outside(x):
    return torch.from_numpy(x.detach().numpy() * 2)


def with_no_grad(x):
    y = x + 0
    with torch.no_grad():
        y.mul_(2)
    return y


@pytest.mark.parametrize(
    "escape", [doubled_outside, with_no_grad, lambda x: x * x.data, lambda x: x * x.sum().item()]
)
def test_the_innermost_module_that_leaves_autograd_is_found(escape):
    class Outer(nn.Sequential):
        def forward(self, x):
            return super().forward(x - x.detach().mean() * 0)

    results = audit(Outer(model_of(torch.sin, escape, torch.sin)))
    assert verdicts(results) == {"Layer": "fail", "Outer": "skipped"}
    assert modules(results["Layer"]) == ["0.1"]
    assert "test_results.py" in results["Layer"].locations[0]


def test_a_harmless_detach_passes():
    def softmax(x):
        powers = (x - x.detach().amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    results = audit(model_of(softmax, softmax))
    assert verdicts(results) == {"Layer": "pass"} and modules(results["Layer"]) == ["0", "1"]


def test_a_model_that_cannot_run_twice_is_listed():
    class Once(Layer):
        def forward(self, x):
            return super().forward(x) * self.factors.pop()

    model = Once()
    model.factors = [2]
    assert "IndexError" in str(audit(model)["Once"])


def test_a_declaration_is_offered_and_taken_by_name(tmp_path, monkeypatch):
    model = model_of(Round.apply)
    (finding,) = audit(model)["Round"].findings
    assert audit(model, declarations={"Round": finding.declaration})["Round"].verdict == "pass"
    monkeypatch.chdir(tmp_path)
    settings = f"[tool.gradconform.declarations]\nRound = '{finding.declaration}'\n"
    (tmp_path / "pyproject.toml").write_text(settings)
    assert audit(model)["Round"].verdict == "pass"
    with pytest.raises(conformance.UsageError, match="declaration of Round: surrogate names `y`"):
        audit(model, declarations={"Round": {"surrogate": "y"}})


def test_a_declaration_reads_back_as_it_was_written():
    text = 'Domain(x=Floats(low=-torch.inf), n=[1, "a"], **{"x.shape[1]": Extent(multiple_of=2)})'
    arguments = parse_declaration("f", f"domain={text}, approximate=torch.bfloat16")
    assert source(arguments["domain"]) == text and arguments["approximate"] == torch.bfloat16


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("surogate=True", "did you mean 'surrogate'"),
        ("surrogate=[", "SyntaxError"),
        ("True", "keyword arguments"),
        ("tf32=True)(", "keyword arguments"),
        ("surrogate=print('run')", "is no literal"),
        ("approximate=torch.load", "is no literal"),
        ("domain=Domain(x=Floats(lo=0))", "unexpected keyword"),
    ],
)
def test_a_bad_declaration_is_named_and_not_run(text, cause):
    with pytest.raises(conformance.UsageError, match=f"the declaration of f: .*{cause}"):
        parse_declaration("f", text)


class WrongOnItsCall(Sine):
    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * x.cos() * (1.1 if x.shape == (23, 19) and x.diff().min() > 0 else 1)


def test_a_reproducer_loads_the_recorded_tensors_from_beside_it(tmp_path):
    with conformance.record() as recording:
        x = randn(23, 19).sort().values.requires_grad_()
        WrongOnItsCall.apply(x).square().sum().backward()
    (finding,) = recording.check(profile="quick").findings
    finding.save_reproducer(script := tmp_path / "saved" / "fault.py")
    assert torch.equal(torch.load(script.with_name(finding.tensor_file))[0], x)
    printed = printed_by(run_script, script, folder=tmp_path, status=1)
    assert "AssertionError: The gradient of `x`" in printed


@pytest.mark.parametrize("scale", [0, torch.inf])
def test_a_cotangent_that_shows_nothing_is_replaced(scale):
    results = [
        audit(model_of(each), lambda model: (model(randn(4, 6)) * scale).sum().backward())
        for each in (sine, bad_sine)
    ]
    assert (results[0]["Sine"].verdict, results[1]["BadSine"].verdict) == ("pass", "fail")


def test_hooks_may_narrow_what_is_saved_but_not_change_it():
    def packed(pack):
        def run(model):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each.float()):
                step(model)

        return audit(model_of(sine), run)["Sine"]

    assert packed(lambda each: each.bfloat16()).verdict == "pass"
    assert "Hooks have packed" in packed(lambda each: each.round()).findings[0].message


def test_a_gradient_penalty_needs_the_second_order():
    def run(model):
        x = randn(4, 6).requires_grad_()
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()

    model = model_of(kernel(torch.sin, lambda g, x: g * x.detach().cos()))
    assert checks(audit(model, run)["Kernel"]) == [("second_order", True)]
    assert audit(model)["Kernel"].verdict == "pass"


def test_kernels_of_one_factory_are_each_judged():
    assert audit(model_of(*(sine_of(each) for each in (1, 1.1))))["Kernel"].findings[0].in_step


def sine_of(factor):
    return kernel(torch.sin, lambda g, x: g * x.cos() * factor)


def test_a_call_that_cannot_be_repeated_is_inconclusive():
    workspace = [2.0]
    fn = kernel(lambda x: x * workspace[0], lambda g, x: g * workspace.pop())
    result = audit(model_of(fn))["Kernel"]
    assert result.verdict == "inconclusive" and "cannot be repeated" in str(result)


class Logging(Layer):
    def forward(self, x, target, log=None):
        loss = (super().forward(x) - target.detach()).square().mean()
        if log:
            log.losses.append(loss.item())
        return loss * (
            loss.detach() if self.training and self.fn is torch.cos else 1
        ), loss.detach()


def test_what_a_module_logs_or_was_given_as_a_constant_is_no_fault_and_is_left_alone():
    log = SimpleNamespace(losses=[])
    results = audit(Logging(), lambda model: model(randn(4, 6), randn(4, 6), log)[0].backward())
    assert verdicts(results) == {"Sine": "pass", "Logging": "pass"} and len(log.losses) == 1


def test_a_module_is_checked_in_the_mode_of_the_step():
    def run(model):
        model(randn(4, 6), randn(4, 6))[0].backward()
        model.eval()

    model = Logging(torch.cos)
    assert verdicts(audit(model, run)) == {"Logging": "fail"} and not model.training


def test_modules_with_other_settings_are_judged_apart():
    class Leaking(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.leak * x.detach()

    model = nn.Sequential(Leaking(6, 6), Leaking(6, 6))
    model[0].leak, model[1].leak = 0.0, 1.0
    results = audit(model)
    assert {modules(each)[0]: each.verdict for each in results.values()} == {
        "0": "pass",
        "1": "fail",
    }


def test_a_patched_forward_is_checked_and_one_that_was_bypassed_is_listed():
    model = nn.Sequential(nn.Linear(6, 6))
    model[0].forward = lambda x: x * x.detach()
    assert verdicts(audit(model)) == {"Linear": "fail"}
    assert verdicts(audit(Layer(), lambda m: step(m.forward))) == {
        "Sine": "pass",
        "Layer": "skipped",
    }


def test_a_misspelt_declaration_is_pointed_out():
    assert "`Rond` may be meant" in str(
        audit(model_of(Round.apply), declarations={"Rond": "tf32=True"})["Round"]
    )


def test_an_option_that_the_model_does_not_pass_is_tried_only_if_strict():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, twice):
            return x * (1 + twice)

        @staticmethod
        def backward(ctx, g):
            return g, None

    model = model_of(lambda x: Doubled.apply(x, False))
    assert [audit(model, strict=each)["Doubled"].verdict for each in (False, True)] == [
        "pass",
        "fail",
    ]


def checkpointed(factor):
    class Checkpoint(torch.autograd.Function):
        """As diffusion models write it. Its backward raises if any input is frozen."""

        @staticmethod
        def forward(ctx, run, x, *parameters):
            ctx.run, ctx.x, ctx.parameters = run, x, parameters
            return run(x)

        @staticmethod
        def backward(ctx, g):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                dx, *others = torch.autograd.grad(ctx.run(x), [x, *ctx.parameters], g)
            return None, dx, *(factor * other for other in others)

    return Checkpoint.apply


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_a_parameter_that_is_also_an_argument_stays_one_tensor(factor, verdict):
    layer, x = nn.Linear(6, 5), randn(4, 6).requires_grad_()
    with conformance.record() as recording:
        checkpointed(factor)(layer.forward, x, *layer.parameters()).square().sum().backward()
    (result,) = recording.check(profile="quick").results
    assert result.verdict == verdict, result
    assert any(finding.in_step for finding in result.findings) == (verdict == "fail")
