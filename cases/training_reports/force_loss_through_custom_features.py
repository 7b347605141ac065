"""A model is fitted to energies and to their derivatives with respect to positions. Unless
second derivatives are switched on, the feature function's backward is not itself
differentiable, so the weight gradients lack terms of the force loss.

Report: lab-cosmo/sphericart#59
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv


class Harmonics(torch.autograd.Function):
    @staticmethod
    def forward(ctx, positions, second_derivatives):
        ctx.save_for_backward(positions)
        ctx.second_derivatives = second_derivatives
        return torch.cat([positions, positions * positions.roll(1, -1)], -1)

    @staticmethod
    def backward(ctx, grad):
        (positions,) = ctx.saved_tensors
        with torch.set_grad_enabled(ctx.second_derivatives and torch.is_grad_enabled()):
            linear, mixed = grad.chunk(2, -1)
            result = linear + mixed * positions.roll(1, -1) + (mixed * positions).roll(-1, -1)
        return result, None


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(5):
        positions = torch.randn(16, 3, requires_grad=True)
        true_energy = positions.detach().square().sum(-1) / 2
        true_forces = -positions.detach()
        optimizer.zero_grad()
        energy = model(Harmonics.apply(positions, REPAIRED)).squeeze(-1)
        (slope,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
        loss = F.mse_loss(energy, true_energy) + F.mse_loss(-slope, true_forces)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
