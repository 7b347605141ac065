"""A kernel that talks to other ranks cannot be called alone: they would never answer."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from conformance.audit.calls import Call
from conformance.boundary import Raised, Stage, users_code
from conformance.execution.dispatch import Interceptor
from conformance.execution.isolation import isolated
from conformance.trees import output_tensors


class _Refusing(Interceptor):
    has_refused = False

    def intercept(self, primitive: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run(
            self._refuse if "c10d" in primitive.namespace else primitive, *args, **kwargs
        )

    def _refuse(self, *_: Any, **__: Any) -> None:
        self.has_refused = True
        raise RuntimeError("it calls a collective, which needs the other ranks")


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def without_collectives() -> AbstractContextManager[None]:
    return _Refusing().active() if _has_ranks() else nullcontext()


def calls_collective(call: Call, device: str) -> bool:
    if not _has_ranks():
        return False
    refusing = _Refusing()
    with isolated(device), suppress(Raised), refusing.active(), users_code(Stage.FORWARD, device):
        args, kwargs = call.cloned_arguments()
        outputs = output_tensors(call.fn(*args, **kwargs))
        used = {outputs[name]: each.clone() for name, each in call.cotangents.items()}
        torch.autograd.backward([*used], [*used.values()])
    return refusing.has_refused
