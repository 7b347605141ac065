"""The differentiable collectives of `torch.distributed.nn.functional`.

Each rank gives a block of rows and gets one. Its output is its own, as is its cotangent.
"""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives


def halves(x):
    return list(x.unflatten(-1, (2, -1)).unbind(-2))


def blank(x):
    return torch.zeros(x.shape, dtype=x.dtype)


def broadcast(x):
    return collectives.broadcast(x, 0)


def gather(x):
    return collectives.gather(x, 0)


def scatter(x):
    return collectives.scatter([each.contiguous() for each in halves(x)], 0)


def reduce(x):
    return collectives.reduce(x, 0) * (dist.get_rank() == 0)  # elsewhere it is undefined


def reduce_scatter(x):
    return collectives.reduce_scatter(blank(halves(x)[0]), halves(x))


def all_gather(x):
    return collectives.all_gather(x)


def all_to_all(x):
    return collectives.all_to_all([blank(each) for each in halves(x)], halves(x))


def all_to_all_single(x):
    return collectives.all_to_all_single(blank(x), x.contiguous())


def all_reduce(x):
    return collectives.all_reduce(x)


def all_reduce_max(x):
    return collectives.all_reduce(x, dist.ReduceOp.MAX)


COLLECTIVES = [
    broadcast,
    gather,
    scatter,
    reduce,
    reduce_scatter,
    all_gather,
    all_to_all,
    all_to_all_single,
    all_reduce,
    all_reduce_max,
]
