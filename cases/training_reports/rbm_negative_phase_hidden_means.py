"""A restricted Boltzmann machine's negative phase pairs the last visible sample with hidden
means computed from the sample before it, which biases the gradient.

Report: DsysDML/rbms#31
"""

import sys

import torch
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv


def main():
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(10, 6) * 0.5)
    visible_bias = nn.Parameter(torch.zeros(10))
    hidden_bias = nn.Parameter(torch.zeros(6))
    optimizer = torch.optim.SGD([weight, visible_bias, hidden_bias], lr=0.1)
    chains = torch.bernoulli(torch.full((32, 10), 0.5))
    for step in range(5):
        data = torch.bernoulli(torch.full((32, 10), 0.3))
        optimizer.zero_grad()
        with torch.no_grad():
            data_means = torch.sigmoid(data @ weight + hidden_bias)
            for _ in range(3):
                chain_means = torch.sigmoid(chains @ weight + hidden_bias)
                hidden = torch.bernoulli(chain_means)
                chains = torch.bernoulli(torch.sigmoid(hidden @ weight.T + visible_bias))
            if REPAIRED:
                chain_means = torch.sigmoid(chains @ weight + hidden_bias)
            weight.grad = (chains.T @ chain_means - data.T @ data_means) / len(data)
            visible_bias.grad = (chains - data).mean(0)
            hidden_bias.grad = (chain_means - data_means).mean(0)
        optimizer.step()
        print(f"step {step}: gap {(chains.mean() - data.mean()).item():.4f}")


if __name__ == "__main__":
    main()
