"""What the driver and the ranks tell each other."""

import io
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import cloudpickle
import torch

from conformance.execution.dispatch import Interceptor
from conformance.generator.layouts import memory_of

Searched = TypeVar("Searched")


@dataclass
class Request:
    number: int  # of the forward that this is, or whose backward it is
    values: Any  # the rank's arguments, or its cotangents
    needed: tuple[bool, ...] | None  # None for a backward
    released: list[int]  # the forwards whose backward can no longer come
    # The rest puts the rank in the driver's circumstances.
    interceptors: list[Interceptor]
    seed: int
    random_state: bytearray  # an array or a tensor takes longer to pickle
    autocast: tuple[torch.dtype | None, str]  # and the kind of device
    default_dtype: torch.dtype


@dataclass
class Reply:
    values: Any = None  # the output, or the gradients
    tracked: list[bool] = field(default_factory=list)  # whether each output requires a gradient
    # By position among the inputs and then the cotangents: new values of what it overwrote.
    written: dict[int, torch.Tensor] = field(default_factory=dict)
    interceptors: list[Interceptor] = field(default_factory=list)
    random_state: torch.Tensor | None = None
    error: str = ""  # what the kernel raised
    stopper: Exception | None = None  # an error that is no refusal, such as one of our own


class Answered(NamedTuple):
    """The packed replies to one request. After an error, only that of the rank which raised."""

    replies: dict[int, bytes]
    lost: str = ""  # what became of a rank that died or hung


class Transport(Protocol):
    def exchange(self, requests: list[bytes]) -> Answered: ...

    def forget_hangs(self) -> None:
        """After one hang a check has failed, and waits less for the next. A new one waits."""

    def close(self) -> None: ...


class _Pickler(cloudpickle.Pickler):
    """Torch's own way takes a view's whole storage, and is ten times slower."""

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor or value is Request or value is Reply:
            return NotImplemented  # by name, as cloudpickle would find out anew for each message
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        tensor = value.detach().resolve_conj().resolve_neg()
        data = bytearray(memory_of(tensor).cpu().view(torch.uint8).numpy())
        parts = data, tensor.dtype, tuple(tensor.shape), tensor.stride(), value.device.type
        is_weight = isinstance(value, torch.nn.Parameter) and value.requires_grad
        return _weight if is_weight else _tensor, parts


def _tensor(data: bytearray, dtype: torch.dtype, shape: Any, strides: Any, kind: str) -> Any:
    if not data:
        return torch.empty(shape, dtype=dtype, device=kind)
    memory = torch.frombuffer(data, dtype=dtype).to(kind, copy=True)
    return memory.as_strided(shape, strides).detach()


def _weight(*parts: Any) -> Any:
    return torch.nn.Parameter(_tensor(*parts))


def packed(message: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(message)
    return file.getvalue()
