"""Scans, recursive filters and differential equations."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("mambapy.pscan", "mambapy", is_handwritten=True)
def mambapy_pscan():
    from mambapy.pscan import pscan

    return (
        pscan,
        torch.rand(2, 12, 4, 3, requires_grad=True),
        torch.randn(2, 12, 4, 3, requires_grad=True),
    )


@call("mambapy.Mamba", "mambapy", is_handwritten=True)
def mambapy_mamba():
    from mambapy.mamba import Mamba, MambaConfig

    return Mamba(MambaConfig(d_model=8, n_layers=1, d_state=4)), torch.randn(
        2, 12, 8, requires_grad=True
    )


@call("torchlpc.sample_wise_lpc", "torchlpc", is_handwritten=True)
def torchlpc_sample_wise_lpc():
    from torchlpc import sample_wise_lpc

    # Small coefficients keep the filter stable.
    coefficients = 0.2 * torch.randn(2, 40, 3)
    return (
        sample_wise_lpc,
        torch.randn(2, 40, requires_grad=True),
        coefficients.requires_grad_(),
        torch.randn(2, 3, requires_grad=True),
    )


@call("torchcomp.compressor_core", "torchcomp", is_handwritten=True)
def torchcomp_compressor_core():
    from torchcomp.core import compressor_core

    attack, release = torch.tensor([0.5, 0.3]), torch.tensor([0.1, 0.05])
    return (
        compressor_core,
        torch.rand(2, 64, requires_grad=True),
        torch.ones(2),
        attack.requires_grad_(),
        release.requires_grad_(),
    )


@call(
    "torchcomp.compexp_gain",
    "torchcomp",
    is_handwritten=True,
    comp_thresh=-12.0,
    comp_ratio=4.0,
    exp_thresh=-40.0,
    exp_ratio=0.5,
    at=0.3,
    rt=0.05,
)
def torchcomp_compexp_gain():
    from torchcomp import compexp_gain

    return compexp_gain, torch.rand(2, 64, requires_grad=True)


@call("torchcomp.limiter_gain", "torchcomp", is_handwritten=True)
def torchcomp_limiter_gain():
    from torchcomp import limiter_gain

    threshold, attack, release = (
        torch.full((2,), v, requires_grad=True) for v in (-6.0, 0.3, 0.05)
    )
    return limiter_gain, torch.randn(2, 64, requires_grad=True), threshold, attack, release


@call("torchdiffeq.odeint", "torchdiffeq", method="rk4")
def torchdiffeq_odeint():
    from torchdiffeq import odeint

    def solve(y0, weight, t, **options):
        return odeint(lambda _, y: torch.tanh(y @ weight), y0, t, **options)

    return (
        solve,
        torch.randn(8, 4, requires_grad=True),
        torch.randn(4, 4, requires_grad=True),
        torch.linspace(0, 1, 6),
    )


@call("torchdiffeq.odeint_adjoint", "torchdiffeq", is_handwritten=True, rtol=1e-3, atol=1e-4)
def torchdiffeq_odeint_adjoint():
    from torchdiffeq import odeint_adjoint

    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, t, y):
            return torch.tanh(self.linear(y))

    return odeint_adjoint, Field(), torch.randn(8, 4, requires_grad=True), torch.tensor([0.0, 1.0])
