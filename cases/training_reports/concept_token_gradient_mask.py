"""Embedding gradients should be cleared for every token except the new concept tokens. The
masks of the two tokens are joined with 'or' instead of 'and', which clears their rows too.

Report: adobe-research/custom-diffusion#41
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv

VOCABULARY = 12
CONCEPT_TOKENS = (10, 11)


def rows_to_clear():
    rows = torch.arange(VOCABULARY)
    mask = rows != CONCEPT_TOKENS[0]
    for token in CONCEPT_TOKENS[1:]:
        mask = mask & (rows != token) if REPAIRED else mask | (rows != token)
    return mask


def main():
    torch.manual_seed(0)
    embedding = nn.Embedding(VOCABULARY, 8)
    denoiser = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 8))
    optimizer = torch.optim.AdamW([*embedding.parameters(), *denoiser.parameters()], lr=1e-2)
    for step in range(5):
        prompts = torch.randint(10, (8, 4))
        prompts[:4, 0], prompts[4:, 0] = CONCEPT_TOKENS
        latents, noise = torch.randn(8, 8), torch.randn(8, 8)
        inputs = torch.cat([latents + noise, embedding(prompts).mean(1)], -1)
        loss = F.mse_loss(denoiser(inputs), noise)
        loss.backward()
        embedding.weight.grad[rows_to_clear()] = 0
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
