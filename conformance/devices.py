"""Which devices exist here."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from conformance.errors import DeviceLost, UsageError, one_line


def parse_device(device: str | torch.device) -> str:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"unknown device {device!r}; try cpu, cuda or cuda:1") from None
    return "cpu" if parsed.type == "cpu" else str(parsed)


def is_available(device: str) -> bool:
    try:
        torch.zeros(1, device=device).cpu()
    except Exception:  # each backend has its own way to say that it is absent
        return False
    return True


def was_available(device: str) -> bool:
    """Whether this process has held memory on this CUDA device."""
    place = torch.device(device)
    exists = place.type == "cuda" and (place.index or 0) < torch.cuda.device_count()
    return exists and torch.cuda.is_initialized() and torch.cuda.max_memory_reserved(place) > 0


def require_device(device: str | torch.device) -> str:
    name = parse_device(device)
    if not is_available(name):
        raise UsageError(f"device {name!r} is not available to torch {torch.__version__} here")
    return name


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
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    elif device != "cpu":
        torch.zeros(1, device=device).cpu()


def raise_if_lost(device: str, error: BaseException) -> None:
    """After an illegal access every later call fails too, which must not pass for refusals."""
    if device != "cpu" and not is_available(device):
        raise DeviceLost(f"{device} is unusable after {one_line(error)}") from error
