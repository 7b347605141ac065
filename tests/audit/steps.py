"""A small model whose layers can be given any kernel, and a step of it."""

import torch
from torch import nn

import conformance


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


class BadSine(Sine):
    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos() * 1.01


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g


sine, bad_sine = Sine.apply, BadSine.apply  # bound before any recording


class Layer(nn.Module):
    def __init__(self, fn=sine):
        super().__init__()
        self.fn, self.linear = fn, nn.Linear(6, 6)

    def forward(self, x):
        return x + self.fn(self.linear(x))


def model_of(*kernels):
    torch.manual_seed(0)
    return nn.Sequential(*map(Layer, kernels))


def step(model, rows=4):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(1), requires_grad=True)
    model(x).square().mean().backward()


def audit(model, run=step, **options):
    """The results by name."""
    with conformance.record(model) as recording:
        run(model)
    return {each.op: each for each in recording.check(profile="quick", **options).results}


def verdicts(results):
    return {name: each.verdict for name, each in results.items()}


def modules(result):
    return [each.rpartition(" ")[0] for each in result.locations]
