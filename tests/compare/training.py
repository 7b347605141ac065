"""A small training run with many switches, and a quick way to trace it in another process."""

import os
import pickle
import tempfile
import time
from collections import OrderedDict
from functools import cache
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

from conformance.compare.comparison_result import compare_traces
from conformance.compare.startup import TraceOptions
from conformance.compare.tracer import Tracer
from conformance.compare.traces import SUFFIX
from tests.audit.forking import start


def scale_gradient(x, factor):
    return x.detach() + factor * (x - x.detach())


class Norm(nn.RMSNorm):
    def forward(self, x):
        if not self.kind:
            return super().forward(x)
        x = scale_gradient(x, 1.2 if self.kind == "backward" else 1).float()
        weight = scale_gradient(self.weight, 1.2 if self.kind == "weight" else 1)
        count = x.shape[-1] - 4 * (self.kind == "forward")
        normed = x * (x.square().sum(-1, keepdim=True) / count + self.eps).rsqrt() * weight
        if self.kind == "last row":
            normed = torch.cat([normed[:-1], 100 + normed[-1:]])
        return normed * torch.nan if self.kind == "nan" else normed


class Block(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options, self.norm, self.up = options, Norm(32, 1e-6), nn.Linear(32, 32)
        self.norm.kind = options.get("norm")
        self.drop = nn.Dropout(options.get("dropout", 0))
        self.extra = nn.Identity() if options.get("extra") else None

    def branch(self, x):
        normed = self.norm(x)
        if self.options.get("pads"):
            normed = F.pad(normed[:-1], (0, 0, 0, 1))
        return self.drop(F.gelu(self.up(normed)))

    def forward(self, x):
        x = self.extra(x) if self.extra else x
        if "reentrant" in self.options:
            return x + checkpoint.checkpoint(
                self.branch,
                x,
                use_reentrant=self.options["reentrant"],
                preserve_rng_state=not self.options.get("forgets_masks"),
            )
        return x + self.options.get("residual", 1) * self.branch(x)


def train(options):
    get = options.get
    if "seed" in options:
        torch.manual_seed(options["seed"])
    model = nn.Sequential(
        OrderedDict(
            stem=nn.Linear(8, 32),
            first=Block({"dropout": get("dropout", 0)}),
            second=Block(options),
            head=nn.Linear(32, 5),
        )
    )
    model.stem.requires_grad_(not get("freezes"))
    wrapped = nn.Sequential(OrderedDict(module=model)) if get("wraps") else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, betas=(get("beta", 0.9), 0.999))
    scaler = torch.amp.GradScaler("cpu", 256, enabled=bool(get("scaler")))
    data, parts = torch.Generator().manual_seed(get("data", 0)), get("parts", 1)
    if get("unseeded"):
        data.seed()
    torch.rand(get("draws", 0))
    for step in range(5):
        x, y = torch.randn(16, 8, generator=data), torch.randint(5, (16,), generator=data)
        for xs, ys in zip(x.chunk(parts), y.chunk(parts), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=bool(get("bfloat16"))):
                loss = F.cross_entropy(wrapped(xs), ys, label_smoothing=get("smoothing", 0))
            scaler.scale(loss / get("divisor", parts)).backward()
        if get("overflows") and step == (0 if get("scaler") else 1):
            model.stem.bias.grad[0] = torch.inf
        scaler.unscale_(optimizer)
        if get("halves"):
            model.first.up.bias.grad /= 2
        nn.utils.clip_grad_norm_(model.parameters(), get("clip", 100))
        scaler.step(optimizer)
        scaler.update()
        if get("clamps"):
            model.head.weight.data.clamp_(-0.1, 0.1)
        if not get("stale"):
            optimizer.zero_grad()


def _traced(options, function, *args):
    torch.set_num_threads(1)
    Tracer(options).start()
    function(*args)


def pickled_traces(options, function, *args, ranks=1):
    """The trace of each rank, in order."""
    with tempfile.TemporaryDirectory() as folder:
        options = options._replace(folder=folder, supervisor=os.getpid())
        group = {"WORLD_SIZE": str(ranks), "STORE": f"file://{folder}/store"}
        processes = [
            start(_traced, options, function, *args, RANK=str(rank), **group)
            for rank in range(ranks)
        ]
        paths = [Path(folder, f"{process.pid}{SUFFIX}") for process in processes]
        try:
            while not all(path.exists() for path in paths):
                assert all(process.is_alive() for process in processes)
                time.sleep(0.005)
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
        return [path.read_bytes() for path in paths]


@cache
def stored_trace(train, perturbation, is_plain, **switches):
    options = TraceOptions("", 0, 0, False, True, not is_plain, perturbation)
    return pickled_traces(options, train, switches)[0]


def compared(candidate, common=None, is_plain=False, train=train):
    """The result for a run with these switches, against one with only the common ones."""
    common = common or {}

    def traces(options, perturbation=0.0, is_plain=is_plain):
        return [pickle.loads(stored_trace(train, perturbation, is_plain, **options))]

    other = traces(common | candidate, is_plain=False)
    return compare_traces(traces(common), other, lambda roundoff: traces(common, roundoff))
