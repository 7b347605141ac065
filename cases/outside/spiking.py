"""Spiking neurons and their surrogate gradients."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("snntorch.fast_sigmoid", "snntorch", is_handwritten=True)
def snntorch_fast_sigmoid():
    from snntorch import surrogate

    return surrogate.fast_sigmoid(slope=25), torch.randn(8, 16, requires_grad=True)


@call("snntorch.atan", "snntorch", is_handwritten=True)
def snntorch_atan():
    from snntorch import surrogate

    return surrogate.atan(), torch.randn(8, 16, requires_grad=True)


@call("snntorch.sigmoid", "snntorch", is_handwritten=True)
def snntorch_sigmoid():
    from snntorch import surrogate

    return surrogate.sigmoid(), torch.randn(8, 16, requires_grad=True)


@call("snntorch.triangular", "snntorch", is_handwritten=True)
def snntorch_triangular():
    from snntorch import surrogate

    return surrogate.triangular(), torch.randn(8, 16, requires_grad=True)


@call("snntorch.straight_through_estimator", "snntorch", is_handwritten=True)
def snntorch_straight_through_estimator():
    from snntorch import surrogate

    return surrogate.straight_through_estimator(), torch.randn(8, 16, requires_grad=True)


@call("snntorch.state_quant", "snntorch", is_handwritten=True)
def snntorch_state_quant():
    from snntorch.functional import quant

    return quant.state_quant(num_bits=4), torch.randn(8, 16, requires_grad=True)


@call("snntorch.Leaky", "snntorch", is_handwritten=True)
def snntorch_leaky():
    import snntorch

    return (
        snntorch.Leaky(beta=0.9),
        torch.randn(8, 16, requires_grad=True),
        torch.rand(8, 16, requires_grad=True),
    )


@call("snntorch.Synaptic", "snntorch", is_handwritten=True)
def snntorch_synaptic():
    import snntorch

    return (
        snntorch.Synaptic(alpha=0.9, beta=0.8),
        torch.randn(8, 16, requires_grad=True),
        torch.rand(8, 16, requires_grad=True),
        torch.rand(8, 16, requires_grad=True),
    )


@call("snntorch.ce_rate_loss", "snntorch")
def snntorch_ce_rate_loss():
    from snntorch.functional import ce_rate_loss

    spikes = (torch.rand(6, 4, 10) < 0.3).float()
    return ce_rate_loss(), spikes.requires_grad_(), torch.randint(10, (4,))
