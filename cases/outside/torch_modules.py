"""Torch's own modules, each with the first of torch's samples for it."""

import copy
from functools import partial

import torch
from torch.testing._internal.common_modules import module_db

from cases.outside.calls import Call
from conformance.trees import output_tensors


def _usable(info):
    """Some samples take no call, and some give NaN."""
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
    )
    for sample in (each for each in samples if each.forward_input):
        given, call = sample.constructor_input, sample.forward_input
        module = info.module_cls(*given.args, **given.kwargs).float()
        outputs = output_tensors(copy.deepcopy(module)(*call.args, **call.kwargs))
        if all(each.isfinite().all() for each in outputs.values()):
            yield module, call


def _build(info):
    module, call = next(_usable(info))
    return module, *call.args


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    CALLS = [
        Call(info.name, "torch", partial(_build, info), next(_usable(info))[1].kwargs)
        for info in module_db
    ]
