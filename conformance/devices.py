"""Which devices exist here."""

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


def require_device(device: str | torch.device) -> str:
    name = parse_device(device)
    if not is_available(name):
        raise UsageError(f"device {name!r} is not available to torch {torch.__version__} here")
    return name


def raise_if_lost(device: str, error: BaseException) -> None:
    """After an illegal access every later call fails too, which must not pass for refusals."""
    if device != "cpu" and not is_available(device):
        raise DeviceLost(f"{device} is unusable after {one_line(error)}") from error
