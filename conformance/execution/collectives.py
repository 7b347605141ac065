"""A kernel that talks to other ranks cannot be called alone: they would never answer."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor, modes_set_aside

NEEDS_RANKS = (
    "the kernel calls a collective, which needs the other ranks; "
    "check it through conformance.on_ranks(fn, ranks, inputs=[...], outputs=...)"
)


def _is_collective(primitive: Any) -> bool:
    return "c10d" in primitive.namespace


class _Refusing(Interceptor):
    stays_local, has_refused = True, False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run(self._refuse if _is_collective(primitive) else primitive, *args, **kwargs)

    def _refuse(self, *_: Any, **__: Any) -> None:
        self.has_refused = True
        raise RuntimeError("it calls a collective, which needs the other ranks")


class CollectivesUntouched(TorchDispatchMode):
    """Hides them from the interceptors beneath, since their results are still being written."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with modes_set_aside() if _is_collective(func) else nullcontext():
            return func(*args, **kwargs or {})


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def without_collectives() -> AbstractContextManager[None]:
    return _Refusing().active() if has_ranks() else nullcontext()


def calls_collective(run: Callable[[], object]) -> bool:
    """It is run only where there is a process group, and stopped at the first collective."""
    if not has_ranks():
        return False
    refusing = _Refusing()
    with suppress(Raised), refusing.active():
        run()
    return refusing.has_refused


def wants_group(error: BaseException) -> bool:
    """Whether it comes from a collective that found no process group."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return dist.is_available() and dist.distributed_c10d._get_default_group.__code__ in codes[-1:]


@contextmanager
def default_group_as(group: Any) -> Iterator[None]:
    world = torch.distributed.distributed_c10d._world
    before, world.default_pg = world.default_pg, group
    try:
        yield
    finally:
        world.default_pg = before
