"""Torch's own modules, each with the first of torch's samples for it."""

from functools import partial

import torch
from torch.testing._internal.common_modules import module_db

from cases.outside.calls import Call


def _sample(info):
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
    )
    return next(each for each in samples if each.forward_input)


def _build(info):
    sample = _sample(info)
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    return module, *sample.forward_input.args


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    CALLS = [
        Call(info.name, "torch", partial(_build, info), _sample(info).forward_input.kwargs)
        for info in module_db
    ]
