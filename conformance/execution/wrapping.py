"""Wrappers that make a plain call of a kernel run it in a mode, such as vmap or a checkpoint.

Each takes the kernel and some options, and returns a callable with the kernel's own signature, so
that the ordinary checks apply to it. Options that concern single arguments are dicts, whose keys
are positions among the leaves of the call.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

from conformance.execution.dispatch import compiled_or_refused

Kernel = Callable[..., Any]
ByPosition = dict[int, Any]


def on_tensors(fn: Kernel, args: Any, kwargs: Any) -> tuple[list[Any], Kernel, Kernel]:
    """Return a call in the flat form that torch's transforms take, as `(leaves, run, rebuild)`.

    `run` makes the call with some leaves replaced, by position, and returns its output tensors.
    `rebuild` puts such tensors into the structure that the latest `run` returned.
    """
    leaves, structure = tree_flatten((list(args), kwargs))
    latest: dict[str, Any] = {}

    def run(replaced: ByPosition) -> tuple[torch.Tensor, ...]:
        given = [replaced.get(position, leaf) for position, leaf in enumerate(leaves)]
        args, kwargs = tree_unflatten(given, structure)
        outputs, latest["structure"] = tree_flatten(fn(*args, **kwargs))
        latest["outputs"] = [... if torch.is_tensor(output) else output for output in outputs]
        return tuple(filter(torch.is_tensor, outputs))

    def rebuild(tensors: Iterable[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        outputs = [next(remaining) if output is ... else output for output in latest["outputs"]]
        return tree_unflatten(outputs, latest["structure"])

    return leaves, run, rebuild


def tangent_in(dual: torch.Tensor) -> torch.Tensor:
    """Return the tangent of a tensor in forward mode, or zeros if it has none."""
    primal, tangent = forward_ad.unpack_dual(dual)
    return torch.zeros_like(primal) if tangent is None else tangent


def in_a_batch(fn: Kernel, others: ByPosition, axis: int, member: int) -> Kernel:
    """Return a kernel that runs as one member of a vmap, beside the members in `others`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, run, rebuild = on_tensors(fn, args, kwargs)
        batch, axes = _batch(leaves, others, axis, member)
        outputs = torch.vmap(run, (axes,), randomness="same")(batch)
        return rebuild([output[member] for output in outputs])

    return call


def per_sample(fn: Kernel, others: ByPosition, axis: int, member: int) -> Kernel:
    """Return a kernel whose gradient is one member's in a vmap of `torch.func.vjp`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, run, rebuild = on_tensors(fn, args, kwargs)
        tensors = _tensors_by_position(leaves)
        variables = [position for position, tensor in tensors.items() if tensor.requires_grad]

        def gradients_of(sample: ByPosition, cotangents: ByPosition) -> ByPosition:
            def differentiable(point: ByPosition) -> ByPosition:
                outputs = run(_clones(sample | point))
                return {position: outputs[position] for position in cotangents}

            point = {key: sample.get(key, leaves[key].detach()) for key in variables}
            return torch.func.vjp(differentiable, point)[1](cotangents)[0]

        class PerSample(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *_: Any) -> Any:
                ctx.set_materialize_grads(False)
                return run(_clones(tensors))

            @staticmethod
            def backward(ctx: Any, *cotangents: Any) -> Any:
                own = {position: leaves[position].detach() for position in others}
                batch, axes = _batch(own, others, axis, member)
                # The other members get the opposite cotangent, so that mixing them up shows.
                size = 1 + len(next(iter(others.values())))
                signs = [1 if number == member else -1 for number in range(size)]
                batched_cotangents = {
                    position: torch.stack([cotangent * sign for sign in signs])
                    for position, cotangent in enumerate(cotangents)
                    if cotangent is not None
                }
                gradients = torch.vmap(gradients_of, (axes, 0))(batch, batched_cotangents)
                return tuple(gradients[position][member] for position in variables)

        return rebuild(PerSample.apply(*(leaves[position] for position in variables)))

    return call


def _batch(own: Any, others: ByPosition, axis: int, member: int) -> tuple[ByPosition, ByPosition]:
    """Return each of the call's `own` tensors stacked among the others, and its batch axis."""
    batch, axes = {}, {}
    for position, rest in others.items():
        axes[position] = min(axis, own[position].ndim)
        members = [*rest[:member], own[position], *rest[member:]]
        batch[position] = torch.stack(members, axes[position])
    return batch, axes


def _tensors_by_position(leaves: list[Any]) -> ByPosition:
    return {position: leaf for position, leaf in enumerate(leaves) if torch.is_tensor(leaf)}


def _clones(tensors: ByPosition) -> ByPosition:
    return {position: tensor.clone() for position, tensor in tensors.items()}


def checkpointed(fn: Kernel, use_reentrant: bool) -> Kernel:
    """Return a kernel whose forward is run again in its backward."""

    def call(*args: Any, **kwargs: Any) -> Any:
        from torch.utils.checkpoint import checkpoint

        leaves, run, rebuild = on_tensors(fn, args, kwargs)
        tensors = _tensors_by_position(leaves)

        def layer(anchor: torch.Tensor, *given: torch.Tensor) -> Any:
            return run(dict(zip(tensors, given, strict=True)))

        # Unless an argument requires a gradient, a reentrant checkpoint gives parameters none.
        anchor = torch.zeros((), requires_grad=True)
        return rebuild(checkpoint(layer, anchor, *tensors.values(), use_reentrant=use_reentrant))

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
