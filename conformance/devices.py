"""The one module that knows what differs between devices. Any backend of torch's will do."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from conformance.errors import DeviceLost, UsageError, one_line

_answered: set[str] = set()  # the kinds of device that have worked in this process


def parse_device(device: str | torch.device) -> str:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"unknown device {device!r}; try cpu, cuda or cuda:1") from None
    return "cpu" if parsed.type == "cpu" else str(parsed)


def kind_of(device: str) -> str:
    return torch.device(device).type


def device_among(values: Iterable[object]) -> str:
    """The accelerator that holds any tensor among these, or else the CPU."""
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return next((str(each.device) for each in tensors if not each.is_cpu), "cpu")


def is_available(device: str) -> bool:
    try:
        with suppress(torch.OutOfMemoryError):  # it is full, but it is there
            torch.zeros(1, dtype=torch.float32, device=device).cpu()
    except Exception:  # each backend has its own way to say that it is absent
        return False
    _answered.add(kind_of(device))
    return True


def was_available(device: str) -> bool:
    """Whether this process has used the device."""
    accelerator, index = torch.accelerator.current_accelerator(), torch.device(device).index or 0
    if accelerator is None or accelerator.type != kind_of(device):
        return False
    has_worked = accelerator.type in _answered or _ask(device, "max_memory_allocated", device)
    return index < torch.accelerator.device_count() and bool(has_worked)


def require_device(device: str | torch.device) -> str:
    name = parse_device(device)
    if not is_available(name):
        raise UsageError(f"device {name!r} is not available to torch {torch.__version__} here")
    return name


def hardware_name(device: str) -> str:
    """Of an accelerator that is there."""
    if device == "cpu" or not is_available(device):
        return ""
    return _ask(device, "get_device_name", device) or kind_of(device)


def has_float64(device: str) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def is_capturing(device: str) -> bool:
    """Whether work is being recorded into a graph, when nothing may be read back."""
    return bool(_ask(device, "is_current_stream_capturing"))


def autocast_dtype(device: str) -> torch.dtype | None:
    kind = kind_of(device)
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def autocast_to(dtype: torch.dtype | None, device: str) -> AbstractContextManager[object]:
    return torch.autocast(kind_of(device), dtype) if dtype else nullcontext()


def _ask(device: str, question: str, *args: Any) -> Any:
    """None if this backend's module has no such function."""
    function = getattr(torch.get_device_module(device), question, None)
    return function(*args) if function else None


def made_current(device: str) -> AbstractContextManager[object]:
    """Triton and most extensions launch on the current device, wherever the tensors are."""
    index = torch.device(device).index
    return nullcontext() if index is None else torch.accelerator.device_index(index)


def seed_device(seed: int, device: str) -> None:
    if device != "cpu":
        backend = torch.get_device_module(device)
        getattr(backend, "manual_seed_all", backend.manual_seed)(seed)


def random_states(device: str) -> list[torch.Tensor]:
    own = [] if device == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def random_states_kept(device: str) -> AbstractContextManager[object]:
    if device == "cpu":
        return torch.random.fork_rng([])
    indices = range(torch.get_device_module(device).device_count())
    return torch.random.fork_rng(indices, device_type=kind_of(device))


@contextmanager
def watching(device: str) -> Iterator[None]:
    """Whichever call is the first to notice that the device is lost, raise DeviceLost."""
    try:
        yield
        wait_for(device)
    except Exception as error:
        if not isinstance(error, DeviceLost):
            raise_if_lost(device, error)
        raise


def wait_for(device: str) -> None:
    """An accelerator works, and fails, after the call that started it has returned."""
    if device != "cpu":
        torch.accelerator.synchronize(device)


def raise_if_lost(device: str, error: BaseException) -> None:
    """After an illegal access every later call fails too, which must not pass for refusals."""
    if device != "cpu" and not is_available(device):
        raise DeviceLost(f"{device} is unusable after {one_line(error)}") from error


def has_tf32(device: str) -> bool:
    return kind_of(device) == "cuda"


@contextmanager
def without_tf32(device: str) -> Iterator[None]:
    """Make float32 on CUDA mean float32.

    Torch has older flags and newer switches, and raises when a flag is read that disagrees with
    its switch, as `cudnn.flags()` does. So the flags are turned off too, where they are in use.
    """
    if not has_tf32(device):
        yield
        return
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    with ExitStack() as stack:
        with suppress(RuntimeError):
            if matmul.allow_tf32:
                level = torch.get_float32_matmul_precision()
                on_cpu = backends.mkldnn.matmul  # the level sets this switch too
                stack.callback(_restore, on_cpu, on_cpu.fp32_precision)
                stack.callback(torch.set_float32_matmul_precision, level)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for switch in (matmul, cudnn.conv, cudnn.rnn):
            if switch.fp32_precision == "tf32":
                stack.callback(_restore, switch, "tf32")
                switch.fp32_precision = "ieee"
        yield


def _restore(switch: Any, precision: str) -> None:
    """A switch at "none" reads as its parent does, and must go on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
