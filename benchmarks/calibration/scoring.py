"""Correct gradients with faults planted in them, and what each rule makes of both.

A point is one set of inputs and cotangents, fixed by its number. A case is one kernel at one point.
"""

import random
from dataclasses import dataclass, replace

import torch

from benchmarks.calibration.kernels import FAMILIES
from conformance.checks.context import Context
from conformance.declaration.operator import Operator
from conformance.declaration.specs import Floats
from conformance.dtypes import dtype_name, roundoff
from conformance.execution.function import Answer
from conformance.execution.torch_function import Style, TorchFunction
from conformance.generator import axes
from conformance.generator.case import build_case
from conformance.generator.floats import COTANGENT_PATTERNS
from conformance.generator.recipe import Recipe
from conformance.inference.declare import declare
from conformance.oracles.comparison import CONFIRMING_SAMPLES, THOROUGH_SAMPLES
from conformance.search.trials import run_trial
from conformance.trial import Trial

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ROWS, WIDTHS = (1, 2, 3, 8, 17), (3, 5, 16, 33, 64, 129, 256)
SCALES = ("normal", "normal", "normal", "small", "large", "offset", "same-signed", "wide-ranging")
FAULTS = ("all by 4u", "all by 16u", "all by 64u", "one by 256u")
RULES = ("gradconform", "assert_close", "allclose", "twice eager's error")
_STYLE = Style(leaves=True)  # none of these kernels works in place


@dataclass
class Score:
    label: str
    dtype: torch.dtype
    alarms: dict[str, bool]  # by rule, on the correct gradient
    caught: dict[str, dict[str, bool]]  # by rule and fault


def planted(gradient, fault):
    wide, size = gradient.double(), int(fault.split()[-1][:-1]) * roundoff(gradient.dtype)
    if fault.startswith("all"):
        return (wide * (1 + size)).to(gradient.dtype)
    wide = wide.contiguous()
    wide.view(-1)[wide.abs().argmax()] *= 1 + size
    return wide.to(gradient.dtype)


def rejects_by_assert_close(got, truth, eager):
    """With the default tolerances of `torch.testing.assert_close`, which is slow to fail."""
    rtol = {torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}[got.dtype]
    return not torch.allclose(got, truth.to(got.dtype), rtol=rtol, atol=1e-5)


def rejects_by_allclose(got, truth, eager):
    tolerance = 1e-4 if got.dtype == torch.float32 else 1e-2
    return not torch.allclose(got.double(), truth, rtol=tolerance, atol=tolerance)


def rejects_by_eager_error(got, truth, eager):
    return not (got - truth).abs().max() <= 2 * (eager - truth).abs().max()


PEERS = dict(
    zip(
        RULES[1:],
        [rejects_by_assert_close, rejects_by_allclose, rejects_by_eager_error],
        strict=True,
    )
)


class Point:
    def __init__(self, number):
        draw = random.Random(number)
        self.family = FAMILIES[number % len(FAMILIES)]
        self.dtype = DTYPES[number // len(FAMILIES) % len(DTYPES)]
        shapes = self.family.shapes(draw.choice(ROWS), draw.choice(WIDTHS))
        scale, cotangent = draw.choice(SCALES), draw.choice(COTANGENT_PATTERNS)
        style = draw.choice(["fused", "composite"])
        self.label = (
            f"point {number}: {self.family.name} {dtype_name(self.dtype)} {shapes[0]}, "
            f"{scale} inputs, {cotangent} cotangent, {style} reference"
        )
        specs = {f"x{index}": Floats(shape) for index, shape in enumerate(shapes)}
        reference = getattr(self.family, style)
        operator = Operator(
            "point", reference, domain=lambda _: specs, framework=reference, positional=tuple(specs)
        )
        choices = {
            axes.values_axis(axes.EVERY_INPUT): scale,
            axes.values_axis(axes.EVERY_COTANGENT): cotangent,
        }
        case = build_case(operator, Recipe(number, choices), self.dtype, "cpu")
        context = Context(operator, "cpu", self.dtype, reference_style=_STYLE)
        self.case = case.with_cotangents(context.kernel(case).outputs(case.inputs))
        self.problem = context.problem(self.case, CONFIRMING_SAMPLES)

    def answer(self, kernel):
        return TorchFunction(kernel, self.case.call, _STYLE).answer(*self.problem.point)

    def raises_alarm(self, answer):
        """As in a check, a mismatch counts once more samples confirm it."""
        return all(
            problem.assess_gradients(answer, self.case.wrt).wrong
            for problem in (self.problem, replace(self.problem, samples=THOROUGH_SAMPLES))
        )

    def scores(self):
        answers = {name: self.answer(f) for name, f in self.family.kernels(self.dtype).items()}
        truth, eager = self.problem.true_gradients, answers["composite"].gradients
        for name, answer in answers.items():
            alarms = {RULES[0]: self.raises_alarm(answer)}
            for rule, rejects in PEERS.items():
                alarms[rule] = any(rejects(answer.gradients[k], truth[k], eager[k]) for k in truth)
            caught = {rule: {} for rule in RULES}
            # Locating one entry is slow, so only one kernel of the four gets that fault.
            for fault in FAULTS if name == "fused" else FAULTS[:-1]:
                wrong = planted(answer.gradients["x0"], fault)
                assessment = self.problem.assess_gradients(Answer({}, {"x0": wrong}), ["x0"])
                caught[RULES[0]][fault] = bool(assessment.wrong)
                for rule, rejects in PEERS.items():
                    caught[rule][fault] = rejects(wrong, truth["x0"], eager["x0"])
            yield Score(f"{self.label}, {name} kernel", self.dtype, alarms, caught)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient.double() * ctx.factor).to(gradient.dtype), None


def check_fails(family, dtype, roundoffs, seed=0):
    """Whether a quick check fails the fused kernel with its first gradient scaled by so much."""
    factor = 1 + roundoffs * roundoff(dtype)

    def kernel(first, *others):
        return family.fused(_ScaledGradient.apply(first, factor), *others)

    generator = torch.Generator().manual_seed(seed)
    example = [torch.randn(shape, generator=generator).to(dtype) for shape in family.shapes(4, 16)]
    operator = declare(kernel, tuple(example), {}, family.composite, None, None, 1, False)
    trial = Trial(operator, "cpu", dtype, "quick", seed, until=lambda finding: True)
    return run_trial(trial).verdict == "fail"
