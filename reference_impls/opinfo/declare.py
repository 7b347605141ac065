"""An entry of the database as an `Operator`: its samples are the options of its domain."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from typing import Any

import torch

from conformance import Draw, Floats, Operator
from conformance.declaration.specs import Spec
from conformance.dtypes import is_inexact
from conformance.inference.structure import infer_floats, infer_mask
from conformance.trees import leaves, map_leaves
from reference_impls.opinfo.database import ENTRIES, Entry, Sample
from reference_impls.opinfo.limits import LIMITS, Limit

Call = dict[str, Any]
_UNLIMITED = Limit(reason="")
_IDEAL_SIZE, _MODEST_SIZE = 64, 1024  # in elements, of the plain sample


def call(name: str, /, finish: Callable[[Any], Any] | None = None, **arguments: Any) -> Any:
    """Run the named entry. It goes by name so that a reproducer can simply import it."""
    places = list(takewhile(arguments.__contains__, (f"arg{place}" for place in count(1))))
    positional = [arguments.pop(each) for each in ("input", *places)]
    limit = LIMITS.get(name, _UNLIMITED)
    with limit.around():
        outputs = ENTRIES[name].call(*positional, **arguments)
    return limit.canonical(finish(outputs) if finish else outputs)


def beside_inputs(fn: Callable[..., Any], /, **arguments: Any) -> tuple[torch.Tensor, ...]:
    """The output, and then a copy of each input that could have a gradient."""
    tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
    return fn(**arguments), *(each.clone() for each in tensors if is_inexact(each.dtype))


def declare(entry: Entry) -> Operator:
    limit = LIMITS.get(entry.name, _UNLIMITED)
    plain = partial(call, entry.name)
    return Operator(
        f"torch.{entry.name}",
        partial(beside_inputs, plain) if limit.has_zero_gradient else plain,
        domain=SampleDomain(entry, limit),
        dtypes=entry.dtypes,
        order=limit.order if entry.has_second_order else 1,
        second_order_dtypes=(torch.float64,),
        family="torch",
        promised=False,
        lacks=() if entry.has_forward_mode else ("jvp",),
        surrogate=True if limit.is_stopped else (),
        notes=(limit.reason,) if limit.reason else (),
    )


class SampleDomain:
    """Each sample twice: with generated values that resemble its own, and with its own."""

    def __init__(self, entry: Entry, limit: Limit) -> None:
        self._entry, self._limit = entry, limit
        self._samples: dict[tuple[torch.dtype, str], dict[str, tuple[Sample, bool]]] = {}
        self._calls: dict[tuple[torch.dtype, str, object], Call] = {}

    def __call__(self, draw: Draw) -> Call:
        place = draw.dtype, draw.device
        if place not in self._samples:
            self._samples[place] = self._labelled(*place)
        sample, is_pinned = draw.option("sample", self._samples[place])
        key = (*place, draw.taken["sample"])
        if key not in self._calls:
            self._calls[key] = self._call(sample, is_pinned, *place)
        return self._calls[key]

    def _labelled(self, dtype: torch.dtype, device: str) -> dict[str, tuple[Sample, bool]]:
        numbered = list(enumerate(self._entry.samples(dtype, device)))
        numbered.sort(key=lambda each: _richness(each[1]), reverse=True)
        return {
            f"{number}{suffix}": (sample, bool(suffix))
            for suffix in ("", " with its own values")
            for number, sample in numbered
        }

    def _call(self, sample: Sample, is_pinned: bool, dtype: torch.dtype, device: str) -> Call:
        specs: dict[int, Spec] = {}

        def describe(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            # A sparse tensor, or one that must stay on the host, is passed as it is.
            if leaf.layout != torch.strided or leaf.device.type != torch.device(device).type:
                return leaf.detach()
            spec = self._spec(name, leaf, dtype)
            spec = replace(spec, pinned=True) if is_pinned else spec
            return specs.setdefault(id(leaf), replace(spec, **self._limit.specs.get(name, {})))

        arguments = map_leaves(describe, sample.arguments)
        return arguments | {"finish": sample.finish} if sample.finish else arguments

    def _spec(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> Spec:
        entry, example = self._entry, tensor.detach()
        if tensor.dtype == torch.bool:
            return infer_mask(example)
        if not is_inexact(tensor.dtype):
            return Spec(example=example, pinned=True)
        if not tensor.requires_grad:
            spec = Floats(example=example, pinned=True, constant=True)
        elif name == "input" and entry.is_elementwise:
            # A vector has few layouts, so it is given rows.
            shape = (4, len(example)) if example.ndim == 1 else None
            spec = Floats(shape, example=example, low=entry.bounds[0], high=entry.bounds[1])
        elif name == "input" and entry.takes_symmetric:
            spec = replace(infer_floats((example + example.mH) / 2, False), symmetric=True)
        else:
            spec = infer_floats(example, constant=False)
        if tensor.dtype == dtype.to_real():
            return replace(spec, real=True)
        return spec if tensor.dtype == dtype else replace(spec, dtype=tensor.dtype)


def _richness(sample: Sample) -> tuple[int, ...]:
    """Most cases vary one sample: the one with most to differentiate, at a modest size."""
    tensors = [each for _, each in leaves(sample.arguments) if isinstance(each, torch.Tensor)]
    sizes = [each.numel() for each in tensors if each.requires_grad]
    is_plain = all(each.numel() for each in tensors) and "dtype" not in sample.arguments
    long_axes = min((sum(n > 1 for n in t.shape) for t in tensors if t.requires_grad), default=0)
    return (
        is_plain,
        sum(size > 1 for size in sizes),
        max(sizes, default=0) <= _MODEST_SIZE,
        min(long_axes, 2),
        -abs(sum(sizes) - _IDEAL_SIZE),
    )
