"""The policy update clips the gradients of the value head instead of its own, so the policy
optimizer gets unclipped gradients.

Report: google-deepmind/open_spiel#827
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv

MAX_NORM = 0.5


def update(loss, optimizer, clipped):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(clipped.parameters(), MAX_NORM)
    optimizer.step()


def main():
    torch.manual_seed(0)
    torso = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
    policy_head, value_head = nn.Linear(16, 3), nn.Linear(16, 1)
    policy = nn.Sequential(torso, policy_head)
    policy_optimizer = torch.optim.SGD(policy.parameters(), lr=0.05)
    value_optimizer = torch.optim.SGD(value_head.parameters(), lr=0.05)
    for step in range(5):
        states = torch.randn(16, 6)
        actions = torch.randint(3, (16,))
        returns = 5 * torch.randn(16)

        value_loss = F.mse_loss(value_head(torso(states)).squeeze(-1), returns)
        update(value_loss, value_optimizer, value_head)

        advantages = returns - value_head(torso(states)).squeeze(-1).detach()
        surprise = F.cross_entropy(policy(states), actions, reduction="none")
        policy_loss = (surprise * advantages).mean()
        update(policy_loss, policy_optimizer, policy if REPAIRED else value_head)
        print(f"step {step}: policy {policy_loss.item():.4f} value {value_loss.item():.4f}")


if __name__ == "__main__":
    main()
