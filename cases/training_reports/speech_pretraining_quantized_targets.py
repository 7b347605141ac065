"""In wav2vec 2.0 pretraining the quantized targets are detached before the contrastive loss,
which is the only loss that trains the codebook entries.

Report: facebookresearch/fairseq2#731
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv


class Pretrainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.frontend = nn.Linear(6, 12)
        self.context = nn.Conv1d(12, 8, 3, padding=1)
        self.selector = nn.Linear(12, 10)
        self.codebook = nn.Parameter(torch.randn(10, 8))

    def forward(self, frames, masked):
        features = F.gelu(self.frontend(frames))
        hidden = features.masked_fill(masked[:, None], 0)
        predictions = self.context(hidden.mT).mT[:, masked].flatten(0, 1)
        scores = self.selector(features[:, masked].flatten(0, 1))
        targets = F.gumbel_softmax(scores, tau=2.0, hard=True) @ self.codebook
        if not REPAIRED:
            targets = targets.detach()
        logits = F.cosine_similarity(predictions[:, None], targets[None], dim=-1) / 0.1
        contrastive = F.cross_entropy(logits, torch.arange(len(logits)))
        usage = scores.softmax(-1).mean(0)
        diversity = 1 - torch.exp(-(usage * usage.log()).sum()) / len(usage)
        return contrastive + 0.1 * diversity


def main():
    torch.manual_seed(0)
    model = Pretrainer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    masked = torch.arange(12) % 3 == 1
    for step in range(5):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 12, 6), masked)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
