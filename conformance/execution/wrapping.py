"""A kernel, wrapped so that a plain call runs it in some mode.

Reproducers hold the source of these functions, so each uses only torch and `on_tensors`.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from conformance.execution.dispatch import compiled_or_refused


@contextmanager
def compiling_apart() -> Iterator[None]:
    """No graph is taken from disk, where it would outlive the repair of a backward.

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


Kernel = Any


class Wrapping(NamedTuple):
    wrapper: Callable[..., Kernel]
    options: tuple[Any, ...] = ()
    uses_backward: bool = False  # it refuses `autograd.grad`


def on_tensors(fn: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """A call's leaves; a function from some of them to its output tensors; and from those back."""
    trees = torch.utils._pytree
    last: Any = {}
    leaves, tree = trees.tree_flatten((list(args), kwargs))

    def run(chosen: Any) -> Any:
        args, kwargs = trees.tree_unflatten([chosen.get(*each) for each in enumerate(leaves)], tree)
        outputs, last["tree"] = trees.tree_flatten(fn(*args, **kwargs))
        last["others"] = [... if torch.is_tensor(each) else each for each in outputs]
        return tuple(filter(torch.is_tensor, outputs))

    def rebuild(tensors: Any) -> Any:
        tensors = iter(tensors)
        outputs = [next(tensors) if each is ... else each for each in last["others"]]
        return trees.tree_unflatten(outputs, last["tree"])

    return leaves, run, rebuild


def reading_replica(fn: Any, source: Any, replica: int) -> Any:
    """Where `source` has a result more than once, as on each rank, it returns this one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        source.adapter.replica = replica
        try:
            return fn(*args, **kwargs)
        finally:
            source.adapter.replica = 0

    return call


def in_forward_mode(fn: Any, tangents: Any) -> Any:
    """It returns each output's tangent. `tangents` go by position among the call's leaves."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, run, rebuild = on_tensors(fn, args, kwargs)
        forward_ad = torch.autograd.forward_ad
        with forward_ad.dual_level():
            primals = {at: leaves[at].detach() for at in tangents}
            duals = {k: forward_ad.make_dual(v, tangents[k].to(v)) for k, v in primals.items()}
            pairs = map(forward_ad.unpack_dual, run(duals))
            return rebuild([torch.zeros_like(y) if dy is None else dy for y, dy in pairs])

    return call


def in_a_batch(fn: Any, others: Any, axis: int, member: int) -> Any:
    """The call is one member of a vmap. `others` holds the rest of each batched leaf."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, run, rebuild = on_tensors(fn, args, kwargs)
        axes = {at: min(axis, leaves[at].ndim) for at in others}
        rows = {at: [*rest[:member], leaves[at], *rest[member:]] for at, rest in others.items()}
        batch = {at: torch.stack(each, axes[at]) for at, each in rows.items()}
        return rebuild(
            [each[member] for each in torch.vmap(run, (axes,), randomness="same")(batch)]
        )

    return call


def per_sample(fn: Any, others: Any, axis: int, member: int) -> Any:
    """Its backward takes the call's gradient from a vmap of `torch.func.vjp`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, run, rebuild = on_tensors(fn, args, kwargs)
        variables = [at for at, each in enumerate(leaves) if getattr(each, "requires_grad", False)]

        def gradients(batch: Any, cotangents: Any) -> Any:
            def differentiable(chosen: Any) -> Any:
                outputs = run({at: each.clone() for at, each in (batch | chosen).items()})
                return {at: outputs[at] for at in cotangents}

            point = {at: batch.get(at, leaves[at].detach()) for at in variables}
            return torch.func.vjp(differentiable, point)[1](cotangents)[0]

        class PerSample(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *_: Any) -> Any:
                ctx.set_materialize_grads(False)
                return run({at: e.clone() for at, e in enumerate(leaves) if torch.is_tensor(e)})

            @staticmethod
            def backward(ctx: Any, *cotangents: Any) -> Any:
                axes = {at: min(axis, leaves[at].ndim) for at in others}
                rows = {
                    k: [*v[:member], leaves[k].detach(), *v[member:]] for k, v in others.items()
                }
                batch = {at: torch.stack(each, axes[at]) for at, each in rows.items()}
                signs = [1 if at == member else -1 for at in range(len(rows[min(rows)]))]
                given = {at: each for at, each in enumerate(cotangents) if each is not None}
                seeds = {at: torch.stack([e * sign for sign in signs]) for at, e in given.items()}
                found = torch.vmap(gradients, (axes, 0))(batch, seeds)
                return tuple(found[at][member] for at in variables)

        return rebuild(PerSample.apply(*(leaves[at] for at in variables)))

    return call


def compiled(fn: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # the compiler keeps its variants with the code
    options: Any = {"fallback_random": True, "fx_graph_cache": False}
    return torch.compile(call, dynamic=True, options=options)


def under_autocast(fn: Any, device_type: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16):
            return fn(*args, **kwargs)

    return call


def checkpointed(fn: Any, use_reentrant: bool) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        from torch.utils.checkpoint import checkpoint

        leaves, run, rebuild = on_tensors(fn, args, kwargs)
        tensors = {at: each for at, each in enumerate(leaves) if torch.is_tensor(each)}

        def layer(_: Any, *given: Any) -> Any:
            return run(dict(zip(tensors, given, strict=True)))

        # With no such argument, a reentrant checkpoint gives parameters no gradient.
        anchor = torch.zeros((), requires_grad=True)
        return rebuild(checkpoint(layer, anchor, *tensors.values(), use_reentrant=use_reentrant))

    return call
