"""Loops on two ranks, each under its own recording. Each rank writes its findings as JSON."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import conformance


def audited(wrap=lambda model: model, reduce=lambda model: None, rows=4, has_own_data=True):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 5))
    model = wrap(inner)
    optimizer = torch.optim.SGD(inner.parameters(), 0.1)
    torch.manual_seed(dist.get_rank() * has_own_data)
    with conformance.record() as recording:
        for _ in range(2):
            for _ in range(2):
                scores = model(torch.randn(rows, 6))
                (F.cross_entropy(scores, torch.randint(5, (rows,))) / 2).backward()
            reduce(inner)
            nn.utils.clip_grad_norm_(inner.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    outcome = recording.check(profile="quick")
    return [outcome.verdict, *(f"{each.check} {each.target}" for each in outcome.findings)]


def by_hand(last=lambda gradient: dist.all_reduce(gradient.div_(2))):
    def reduce(model):
        *others, bias = model.parameters()
        for parameter in others:
            dist.all_reduce(parameter.grad.div_(2))
        last(bias.grad)

    return reduce


def with_hooks(model):
    for parameter in model.parameters():
        parameter.register_hook(lambda g: (dist.all_reduce(g := g.clone()), g)[1])
    return model


def compressed(model):
    model = nn.parallel.DistributedDataParallel(model)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def sharded(model, mesh, factor=None):
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    if factor:
        model[0].set_force_sum_reduction_for_comms(True)
        model[0].set_gradient_divide_factor(factor)
    return model


def main(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    mesh, parallel = init_device_mesh("cpu", (2,)), nn.parallel.DistributedDataParallel
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    found = {
        "ddp": audited(parallel),
        "compressed": audited(compressed),
        "same data": audited(parallel, has_own_data=False),
        "by hand": audited(reduce=by_hand()),
        "in hooks": audited(with_hooks),
        "fsdp": audited(lambda model: sharded(model, mesh)),
        "tensors": audited(lambda model: parallelize_module(model, mesh, plan), has_own_data=False),
        "no reduction": audited(),
        "one left out": audited(reduce=by_hand(lambda gradient: None)),
        "one summed": audited(reduce=by_hand(dist.all_reduce)),
        "one broadcast": audited(reduce=by_hand(lambda gradient: dist.broadcast(gradient, 0))),
        "fsdp with two factors": audited(lambda model: sharded(model, mesh, 8.0)),
        "uneven ranks": audited(parallel, rows=2 + 4 * dist.get_rank()),
    }
    Path(f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
