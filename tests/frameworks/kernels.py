"""What the ranks run. They import this file, so it imports nothing but torch at first."""

import os
import signal
import time
from functools import partial

import torch
import torch.distributed as dist


def summed(tensor):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class Around(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.save_for_backward(x)
        ctx.step = backward
        return forward(x)

    @staticmethod
    def backward(ctx, g):
        return ctx.step(g, *ctx.saved_tensors), None, None


def _around(x, forward, backward):
    return Around.apply(x, forward, backward)


def _copied(g, x):
    return g.clone()


def around(forward=torch.clone, backward=_copied):
    return partial(_around, forward=forward, backward=backward)


def calling(x, kernel):
    """One set of ranks serves many kernels."""
    return kernel(x)


def process_id(x):
    return x.new_tensor([os.getpid(), os.getppid()], dtype=torch.int64)


def dies_if_empty(x):
    if not x.numel():
        os.kill(os.getpid(), signal.SIGKILL)
    return x * 2


def refuses_if_empty(x):
    if not x.numel():
        raise ValueError("no empty shards,\nplease")
    return x + 0 * summed(x.detach().sum())


def skips_if_empty(g, x):
    if g.numel():
        summed(g.sum())
    return g.clone()


def sleeps(x):
    time.sleep(x.item())
    total = x.clone()
    dist.all_reduce(total, async_op=True).wait()
    if not x.item():
        time.sleep(0.02)  # the rank that has waited long returns last, which is no deadlock
    return total


def spins(x):
    from conformance.frameworks.ranks.on_gpus import blocking_collectives

    waits, rank = [], dist.get_rank()

    def wait():  # as on a stream whose collective the other rank never joins
        waits.append(None)
        while len(waits) == 2 and rank == 0:
            pass

    with blocking_collectives("cpu", wait):
        dist.all_reduce(x.clone())
    return x


class DiesIfRepeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        if hasattr(ctx, "has_run"):
            os._exit(1)
        ctx.has_run = True
        return g.clone()
