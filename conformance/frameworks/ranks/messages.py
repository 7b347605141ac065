"""The messages between the driver and the ranks, and the errors that they report."""

import io
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import cloudpickle
import torch

from conformance.execution.dispatch import Interceptor
from conformance.generator.layouts import memory_of


class Misplaced(ValueError):
    """The placements do not fit this call."""


class OutputMisplaced(Misplaced):
    """The placements fit the arguments, but not what the ranks returned."""


class RankRaised(RuntimeError):
    """A rank raised, which may be a refusal."""


class RankFailed(RuntimeError):
    """A rank died or hung, or the ranks' results do not fit together. That is never a refusal."""


@dataclass
class Request:
    """One rank's part of a forward or of a backward."""

    number: int  # of the forward that this is, or whose backward it is
    values: Any  # the rank's arguments, or its cotangents
    needed: tuple[bool, ...] | None  # whether each input requires a gradient; None in a backward
    released: list[int]  # the forwards whose backward can no longer come
    # The rest puts the rank in the driver's circumstances.
    interceptors: list[Interceptor]
    seed: int
    random_state: bytearray  # an array or a tensor takes longer to pickle
    device: str  # its kind
    autocast: torch.dtype | None
    default_dtype: torch.dtype


@dataclass
class Reply:
    """One rank's answer to a request."""

    values: Any = None  # the output, or the gradients
    tracked: list[bool] = field(default_factory=list)  # whether each output requires a gradient
    # By position among the inputs and then the cotangents: new values of what it overwrote.
    written: dict[int, torch.Tensor] = field(default_factory=dict)
    interceptors: list[Interceptor] = field(default_factory=list)
    random_state: torch.Tensor | None = None
    error: str = ""  # what the kernel raised
    fatal_error: Exception | None = None  # an error that is no refusal, such as one of our own


class Ending(IntEnum):
    """How a call has ended on one rank. The driver is told of the worst."""

    RETURNED = 0
    RAISED = 1
    LOST_DEVICE = 2


class Replies(NamedTuple):
    """The packed replies to one request. After an error, only that of the rank which raised."""

    by_rank: dict[int, bytes]
    lost: str = ""  # what became of a rank that died or hung


class Transport(Protocol):
    """A way to reach the ranks."""

    def exchange(self, requests: list[bytes]) -> Replies:
        """Send each rank its packed request, and return their replies."""

    def forget_hangs(self) -> None:
        """Wait the full time again. After one hang a check has failed, and so waits less."""

    def close(self) -> None: ...


class _TensorPickler(cloudpickle.Pickler):
    """A pickler that sends only a view's own memory, and is ten times faster than torch's way."""

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor or value is Request or value is Reply:
            return NotImplemented  # by name, as cloudpickle would find out anew for each message
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        tensor = value.detach().resolve_conj().resolve_neg()
        data = bytearray(memory_of(tensor).cpu().view(torch.uint8).numpy())
        parts = data, tensor.dtype, tuple(tensor.shape), tensor.stride(), value.device.type
        is_parameter = isinstance(value, torch.nn.Parameter) and value.requires_grad
        return _parameter if is_parameter else _tensor, parts


def _tensor(data: bytearray, dtype: torch.dtype, shape: Any, strides: Any, kind: str) -> Any:
    if not data:
        return torch.empty(shape, dtype=dtype, device=kind)
    memory = torch.frombuffer(data, dtype=dtype).to(kind, copy=True)
    return memory.as_strided(shape, strides).detach()


def _parameter(*parts: Any) -> Any:
    return torch.nn.Parameter(_tensor(*parts))


def packed(message: Request | Reply) -> bytes:
    file = io.BytesIO()
    _TensorPickler(file).dump(message)
    return file.getvalue()
