"""What a pool's rank changes in `torch.distributed`, so that GPUs behave as the CPU does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from conformance.execution.dispatch import unobserved
from conformance.execution.on_device import overriding

_POINT_TO_POINT = ("send", "recv")  # a send may have to be followed by a receive before it ends


def send_through_cpu() -> None:
    """From now on, let gloo send and receive an accelerator's tensors, which it cannot itself."""
    group: Any = dist.ProcessGroup
    send = group.send

    def staged_send(self: Any, tensors: list[torch.Tensor], *args: Any) -> Any:
        with unobserved():
            copies = [tensor.cpu() for tensor in tensors]
        return send(self, copies, *args)

    def staged(receive: Callable[..., Any]) -> Callable[..., Any]:
        def staged_receive(self: Any, tensors: list[torch.Tensor], *args: Any) -> Any:
            if all(tensor.is_cpu for tensor in tensors):
                return receive(self, tensors, *args)
            with unobserved():
                copies = [tensor.cpu() for tensor in tensors]
            return _StagedReceipt(receive(self, copies, *args), tensors, copies)

        return staged_receive

    group.send = staged_send
    group.recv, group.recv_anysource = staged(group.recv), staged(group.recv_anysource)


class _StagedReceipt:
    """The work of a receive, whose `wait` ends by copying the values to their device."""

    def __init__(self, work: Any, tensors: list[torch.Tensor], copies: list[torch.Tensor]) -> None:
        self._work, self._pairs = work, list(zip(tensors, copies, strict=True))

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        has_arrived: bool = self._work.wait(*args, **kwargs)
        with unobserved():
            while self._pairs:
                tensor, copy = self._pairs.pop()
                tensor.data.copy_(copy)
        return has_arrived

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def blocking_collectives(device: str, wait: Callable[[], None]) -> AbstractContextManager[object]:
    """Return a context in which a synchronous collective returns only once it has ended.

    NCCL merely queues it, and a deadlock would then show at some later wait, where it cannot be
    told from a slow kernel. `wait` waits for the current stream, and so for no asynchronous one.
    """

    def handle(primitive: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        wait()  # for the kernels before it
        result = run()
        wait_in_collective(wait)
        return result

    names = torch._C._dispatch_get_all_op_names()
    collectives = {name.removeprefix("c10d::") for name in names if name.startswith("c10d::")}
    blocking = [name for name in collectives if not name.startswith(_POINT_TO_POINT)]
    return overriding("c10d", blocking, device, handle)


def wait_in_collective(wait: Callable[[], None]) -> None:
    """Wait. A rank with this frame on its stack is in a collective, however busily it waits."""
    wait()
