"""The settings of torch that a new thread, or a new interpreter, would not have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

from conformance.devices import autocast_dtype, autocast_to


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


# Each is a getter and its setter. The older flags for TF32 come before the switches that they set.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, torch.set_default_device),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    _attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(mkldnn, "enabled"),
    *(_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(_attribute(getattr(cudnn, name), "fp32_precision") for name in ("conv", "rnn")),
    _attribute(cuda.matmul, "fp32_precision"),
]


class TorchSettings:
    """A copy of this thread's settings, which can be pickled."""

    def __init__(self, device: str) -> None:
        self._threads = torch.get_num_threads()
        self._autocast = {name: autocast_dtype(name) for name in ("cpu", device)}
        self._values = [_read(getter) for getter, _ in _SETTINGS]

    def apply(self) -> None:
        """Give these settings to the calling thread, for good."""
        torch.set_num_threads(self._threads)
        for device, dtype in self._autocast.items():
            autocast_to(dtype, device).__enter__()
        for (getter, setter), value in zip(_SETTINGS, self._values, strict=True):
            if value is not None and value != _read(getter):
                setter(value)


def _read(getter: Callable[[], Any]) -> Any:
    """Return a setting, or None for a flag that torch refuses to read since its switch differs."""
    try:
        return getter()
    except RuntimeError:
        return None
