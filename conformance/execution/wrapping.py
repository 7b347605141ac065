"""Wrappers that make a plain call of a kernel run it in a mode, such as vmap or a checkpoint.

Each takes the kernel and some options, and returns a callable with the kernel's own signature, so
that the ordinary checks apply to it. A call's tensors go by their names among the leaves of
`(args, kwargs)`.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.autograd import forward_ad

from conformance.execution.dispatch import compiled_or_refused
from conformance.trees import Tensors, leaves, map_leaves, map_tensors, tensors_among

Kernel = Callable[..., Any]
Members = dict[str, list[torch.Tensor]]  # for each batched argument, the rest of its batch


class FlatCall:
    """A call in the form that torch's transforms take: from tensors to a tuple of tensors."""

    def __init__(self, fn: Kernel, args: Any, kwargs: Any) -> None:
        self._fn, self._call = fn, (args, kwargs)
        self.tensors = {name: leaf for name, leaf in leaves(self._call) if torch.is_tensor(leaf)}
        self._structure: Any = None  # it must not hold the outputs, whose graph may hold this call

    def run(self, replaced: Tensors) -> tuple[torch.Tensor, ...]:
        """Return the output tensors of the call with some of its tensors replaced."""
        args, kwargs = map_leaves(replaced.get, self._call)
        result = self._fn(*args, **kwargs)
        self._structure = map_tensors(lambda _: ..., result)
        return tuple(tensors_among(result))

    def rebuild(self, outputs: Iterable[torch.Tensor]) -> Any:
        """Return these tensors in the structure that the latest `run` returned."""
        remaining = iter(outputs)
        return map_leaves(lambda _, leaf: next(remaining) if leaf is ... else leaf, self._structure)


def tangent_in(dual: torch.Tensor) -> torch.Tensor:
    """Return the tangent of a tensor in forward mode, or zeros if it has none."""
    primal, tangent = forward_ad.unpack_dual(dual)
    return torch.zeros_like(primal) if tangent is None else tangent


def in_a_batch(fn: Kernel, others: Members, axis: int, member: int) -> Kernel:
    """Return a kernel that runs as one member of a vmap, beside the members in `others`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        flat = FlatCall(fn, args, kwargs)
        batch, axes = _batch(flat.tensors, others, axis, member)
        outputs = torch.vmap(flat.run, (axes,), randomness="same")(batch)
        return flat.rebuild(output[member] for output in outputs)

    return call


def per_sample(fn: Kernel, others: Members, axis: int, member: int) -> Kernel:
    """Return a kernel whose gradient is one member's in a vmap of `torch.func.vjp`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        flat = FlatCall(fn, args, kwargs)
        variables = [name for name, tensor in flat.tensors.items() if tensor.requires_grad]
        detached = map_tensors(torch.Tensor.detach, flat.tensors)

        def gradients_of(sample: Tensors, cotangents: dict[int, torch.Tensor]) -> Tensors:
            def differentiable(point: Tensors) -> dict[int, torch.Tensor]:
                outputs = flat.run(map_tensors(torch.clone, sample | point))
                return {position: outputs[position] for position in cotangents}

            point = {name: sample.get(name, detached[name]) for name in variables}
            return torch.func.vjp(differentiable, point)[1](cotangents)[0]

        class PerSample(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *_: Any) -> Any:
                ctx.set_materialize_grads(False)
                return flat.run(map_tensors(torch.clone, flat.tensors))

            @staticmethod
            def backward(ctx: Any, *cotangents: Any) -> Any:
                batch, axes = _batch(detached, others, axis, member)
                # The other members get the opposite cotangent, so that mixing them up shows.
                size = 1 + len(next(iter(others.values())))
                signs = [1 if number == member else -1 for number in range(size)]
                batched_cotangents = {
                    position: torch.stack([cotangent * sign for sign in signs])
                    for position, cotangent in enumerate(cotangents)
                    if cotangent is not None
                }
                gradients = torch.vmap(gradients_of, (axes, 0))(batch, batched_cotangents)
                return tuple(gradients[name][member] for name in variables)

        return flat.rebuild(PerSample.apply(*(flat.tensors[name] for name in variables)))

    return call


def _batch(own: Tensors, others: Members, axis: int, member: int) -> tuple[Tensors, dict[str, int]]:
    """Return each of the call's `own` tensors stacked among the others, and its batch axis."""
    batch, axes = {}, {}
    for name, rest in others.items():
        if name in own:  # the values of a sparse tensor are not
            axes[name] = min(axis, own[name].ndim)
            batch[name] = torch.stack([*rest[:member], own[name], *rest[member:]], axes[name])
    return batch, axes


def checkpointed(fn: Kernel, use_reentrant: bool) -> Kernel:
    """Return a kernel whose forward is run again in its backward."""

    def call(*args: Any, **kwargs: Any) -> Any:
        from torch.utils.checkpoint import checkpoint

        flat = FlatCall(fn, args, kwargs)

        def layer(anchor: torch.Tensor, *given: torch.Tensor) -> Any:
            return flat.run(dict(zip(flat.tensors, given, strict=True)))

        # Unless an argument requires a gradient, a reentrant checkpoint gives parameters none.
        given = torch.zeros((), requires_grad=True), *flat.tensors.values()
        return flat.rebuild(checkpoint(layer, *given, use_reentrant=use_reentrant))

    return call


def under_autocast(fn: Kernel, device_type: str) -> Kernel:
    """Return a kernel whose forward runs under autocast to bfloat16."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16):
            return fn(*args, **kwargs)

    return call


def compiled(fn: Kernel) -> Kernel:
    """Return the kernel compiled for dynamic shapes. Call it inside `compiling_apart`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # the compiler keeps its variants with the code
    options: Any = {"fallback_random": True, "fx_graph_cache": False}
    return torch.compile(call, dynamic=True, options=options)


@contextmanager
def compiling_apart() -> Iterator[None]:
    """Compile without graphs from disk, where they would outlive the repair of a backward.

    Built code is named by its content, so it is kept, beside torch's default folder.
    """
    from torch._functorch import config  # these take seconds to import
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = {"TORCHINDUCTOR_CACHE_DIR": f"{default_cache_dir()}_gradconform"}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, folder))
        stack.enter_context(config.patch(enable_autograd_cache=False))
        stack.enter_context(compiled_or_refused())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield


def reading_replica(fn: Kernel, source: Any, replica: int) -> Kernel:
    """Return a kernel in which `source` gives this copy of a result that it has on each rank."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(source.adapter, "replica", replica):
            return fn(*args, **kwargs)

    return call
