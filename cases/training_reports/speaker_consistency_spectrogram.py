"""The frozen speaker encoder computes its spectrogram without gradients. The speaker
consistency loss is added to the total but sends nothing back to the generator.

Report: coqui-ai/TTS#2348
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

RANKS = 1
REPAIRED = "--repaired" in sys.argv


class SpeakerEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(16))
        self.project = nn.Linear(9, 6)

    def forward(self, audio):
        with torch.set_grad_enabled(REPAIRED):
            spectrum = torch.stft(audio, 16, 8, window=self.window, return_complex=True)
            power = torch.view_as_real(spectrum).square().sum(-1)
        return self.project((power + 1e-3).log().mean(-1))


def main():
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(), nn.Linear(16, 64), nn.Tanh())
    speaker_encoder = SpeakerEncoder().requires_grad_(False)
    optimizer = torch.optim.AdamW(generator.parameters(), lr=1e-2)
    for step in range(5):
        text, real = torch.randn(8, 8), 0.5 * torch.randn(8, 64)
        fake = generator(text)
        similarity = F.cosine_similarity(speaker_encoder(fake), speaker_encoder(real)).mean()
        loss = F.mse_loss(fake, real) - 2 * similarity
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
