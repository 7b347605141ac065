"""Models in which one rounding error can have a large effect."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.compare.training import compared, scale_gradient


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.router = nn.Linear(16, 32), nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.SiLU()) for _ in range(4))
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        (weights, chosen), y = self.router(x).softmax(-1).topk(2), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = (chosen == number).nonzero(as_tuple=True)
            y = y.index_add(0, rows, (expert(x[rows]) * weights[rows, slots, None]).to(y.dtype))
        return self.head(x + y)


class Centred(nn.Module):
    """The gradient of its bias cancels to zero, and Adam follows the rounding that is left."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.randn(32, 16) / 4),
            nn.Parameter(torch.randn(32)),
        )
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        y = F.linear(x, self.weight, self.bias)
        return self.head(F.gelu(y - y.mean(0)))


class Encoder(nn.Module):
    """A third of each attention's bias is that of the keys, which has no effect."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 3), nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.layers(x).mean(1))


def rectified():
    return nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5)
    )


MODELS = {
    "experts": (Experts, (32, 16)),
    "centred": (Centred, (32, 16)),
    "encoder": (Encoder, (8, 7, 16)),
    "rectified": (rectified, (8, 16)),
}


def train(options):
    torch.manual_seed(options["seed"])
    make, shape = MODELS[options["model"]]
    model = make()
    batches = [(torch.randn(shape), torch.randint(5, shape[:1])) for _ in range(2)]
    if place := options.get("doubles"):
        model.get_submodule(place).register_forward_pre_hook(lambda _, x: scale_gradient(x[0], 2))
    if options.get("leaks"):
        model.bias.register_hook(lambda gradient: gradient + 0.01)
    optimizer = torch.optim.Adam(model.parameters(), options.get("rate", 1e-3))
    for x, y in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=bool(options.get("bfloat16"))):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def against_float32(model, seed, **faults):
    """The result for a run in bfloat16."""
    return compared({"bfloat16": True, **faults}, {"model": model, "seed": seed}, train=train)
