"""The log-probabilities of an episode are gathered with torch.tensor, which copies their values
out of the graph. Only the value loss yields gradients and the policy never learns.

Report: kengz/SLM-Lab#133
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv


def main():
    torch.manual_seed(0)
    # The first three outputs are action logits and the last one is the state's value.
    network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    for step in range(5):
        states = torch.randn(12, 4)
        log_probs, rewards = [], []
        for state in states:
            policy = torch.distributions.Categorical(logits=network(state)[:3])
            action = policy.sample()
            log_probs.append(policy.log_prob(action))
            rewards.append(float(action == state[:3].argmax()))
        returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
        values = network(states)[:, 3]
        episode = torch.stack(log_probs) if REPAIRED else torch.tensor(log_probs)
        policy_loss = -(episode * (returns - values.detach())).mean()
        loss = policy_loss + 0.5 * F.mse_loss(values, returns)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
