"""Operators whose cost is known, and a clock that only they advance."""

import torch

from conformance import Domain, Operator


class Clock:
    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        self.now += 1e-9
        return self.now


def costly(clock, forward, backward):
    """Doubles its input, at these costs in seconds for each element."""

    class Costly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            clock.now += forward * x.numel()
            return 2 * x

        @staticmethod
        def backward(ctx, cotangent):
            clock.now += backward * cotangent.numel()
            return 2 * cotangent

    return lambda x: Costly.apply(x)


def operator(implementation, framework=None, **shapes):
    domain = Domain(**shapes or {"x": "n"})
    return Operator("kernel", implementation, domain=domain, framework=framework)
