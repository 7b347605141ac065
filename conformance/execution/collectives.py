"""Detecting collectives, which would wait for ever if the kernel were called on one rank alone."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, cast

import torch
import torch.distributed as dist

from conformance.boundary import Raised
from conformance.execution.dispatch import Interceptor, is_collective

NEEDS_RANKS = (
    "the kernel calls a collective, which needs the other ranks; "
    "check it through conformance.on_ranks(fn, ranks, inputs=[...], outputs=...)"
)


class GroupWatcher(Interceptor):
    """An interceptor that notes collectives. It may refuse those that need another rank."""

    stays_local = sees_collectives = True

    def __init__(self, refuses: bool) -> None:
        super().__init__()
        self.largest_group, self._refuses = 0, refuses

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        size = _group_size(primitive, args, kwargs) if is_collective(primitive) else 0
        self.largest_group = max(self.largest_group, size)
        return self.run(self._refuse if size > 1 and self._refuses else primitive, *args, **kwargs)

    def _refuse(self, *_: Any, **__: Any) -> None:
        raise RuntimeError("it calls a collective, which needs the other ranks")


def _group_size(primitive: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """Return the number of ranks in a collective's group, or 0 if it only awaits a result."""
    names = (argument.name for argument in primitive._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    if "process_group" in given:
        return dist.ProcessGroup.unbox(given["process_group"]).size()
    group = given.get("group_name")
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(cast(Any, group))
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return 0 if group is None else group.size()


def has_ranks() -> bool:
    """Return whether this process has a default process group."""
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    """Return the number of ranks that really run, which is 1 without a process group."""
    return dist.get_world_size() if has_ranks() and dist.get_backend() != "fake" else 1


@contextmanager
def watching_collectives(refuses: bool) -> Iterator[GroupWatcher]:
    """Yield a watcher of the block, which is active only if there is a process group."""
    watcher = GroupWatcher(refuses)
    with watcher.active() if has_ranks() else nullcontext():
        yield watcher


def largest_group(run: Callable[[], object]) -> int:
    """Return the most ranks that a collective of this call has, or 0 if it calls none.

    It is run only where there is a process group, and stopped where it would need another rank.
    """
    with watching_collectives(refuses=True) as watcher, suppress(Raised):
        if has_ranks():
            run()
    return watcher.largest_group


def wants_group(error: BaseException) -> bool:
    """Return whether the error comes from a collective that found no process group."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return dist.is_available() and dist.distributed_c10d._get_default_group.__code__ in codes[-1:]


@contextmanager
def default_group_as(group: Any) -> Iterator[None]:
    """Make this the default process group within the block."""
    world = torch.distributed.distributed_c10d._world
    before, world.default_pg = world.default_pg, group
    try:
        yield
    finally:
        world.default_pg = before
