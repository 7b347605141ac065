"""The one module that knows what differs between devices. Any backend of torch's will do."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch

from conformance.errors import DeviceLost, UsageError, one_line

_working_kinds: set[str] = set()  # the kinds of device that have worked in this process
_USUAL_CACHE = 2**26  # bytes, for a backend that does not say
is_tf32_off = False  # within `without_tf32`, for the hook on Triton's launches


def parse_device(device: str | torch.device) -> str:
    """Return the device's name in its usual form, or raise `UsageError`."""
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"unknown device {device!r}; try cpu, cuda or cuda:1") from None
    return "cpu" if parsed.type == "cpu" else str(parsed)


def kind_of(device: str) -> str:
    """Return the device's type, such as "cuda" for "cuda:1"."""
    return torch.device(device).type


def device_among(values: Iterable[object]) -> str:
    """Return the accelerator that holds any tensor among these, or else the CPU."""
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return next((str(tensor.device) for tensor in tensors if not tensor.is_cpu), "cpu")


def is_available(device: str) -> bool:
    """Return whether a tensor can be made on the device and read back now."""
    try:
        with suppress(torch.OutOfMemoryError):  # it is full, but it is there
            # Emulation redirects `torch.zeros`, and not its primitive.
            torch.ops.aten.zeros([1], dtype=torch.float32, device=device).cpu()
    except Exception:  # each backend has its own way to say that it is absent
        return False
    _working_kinds.add(kind_of(device))
    return True


def was_available(device: str) -> bool:
    """Return whether this process has used the device."""
    accelerator, index = torch.accelerator.current_accelerator(), torch.device(device).index or 0
    if accelerator is None or accelerator.type != kind_of(device):
        return False
    has_worked = accelerator.type in _working_kinds or _call_backend(
        device, "max_memory_allocated", device
    )
    return index < torch.accelerator.device_count() and bool(has_worked)


def require_device(device: str | torch.device) -> str:
    """Return the device's name, or raise `UsageError` if it is not available."""
    name = parse_device(device)
    if not is_available(name):
        raise UsageError(f"device {name!r} is not available to torch {torch.__version__} here")
    return name


def hardware_name(device: str) -> str:
    """Return an accelerator's model, or nothing for the CPU or a device that is absent."""
    if device == "cpu" or not is_available(device):
        return ""
    return _call_backend(device, "get_device_name", device) or kind_of(device)


def cache_bytes(device: str) -> int:
    """Return the size of an accelerator's last cache."""
    properties = _call_backend(device, "get_device_properties", device)
    return getattr(properties, "L2_cache_size", _USUAL_CACHE)


def has_float64(device: str) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def is_capturing(device: str) -> bool:
    """Return whether work is being recorded into a graph, when nothing may be read back."""
    return bool(_call_backend(device, "is_current_stream_capturing"))


def autocast_dtype(device: str) -> torch.dtype | None:
    """Return the dtype that autocast now uses on this device, or None if it is off."""
    kind = kind_of(device)
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def autocast_to(dtype: torch.dtype | None, device: str) -> AbstractContextManager[object]:
    """Return a context that autocasts to this dtype. With None it changes nothing."""
    return torch.autocast(kind_of(device), dtype) if dtype else nullcontext()


def _call_backend(device: str, name: str, *args: Any) -> Any:
    """Return what this function of the backend's module returns, or None if it has none."""
    function = getattr(torch.get_device_module(device), name, None)
    return function(*args) if function else None


def made_current(device: str) -> AbstractContextManager[object]:
    """Return a context in which this device is the current one.

    Triton and most extensions launch on the current device, wherever the tensors are.
    """
    index = torch.device(device).index
    return nullcontext() if index is None else torch.accelerator.device_index(index)


def seed_device(seed: int, device: str) -> None:
    if device != "cpu":
        backend = torch.get_device_module(device)
        getattr(backend, "manual_seed_all", backend.manual_seed)(seed)


def random_states(device: str) -> list[torch.Tensor]:
    """Return the states of torch's generators for the CPU and for this device."""
    own = [] if device == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def random_states_kept(device: str) -> AbstractContextManager[object]:
    """Return a context that restores the generators of the CPU and of all devices of this kind."""
    if device == "cpu":
        return torch.random.fork_rng([])
    indices = range(torch.get_device_module(device).device_count())
    return torch.random.fork_rng(indices, device_type=kind_of(device))


@contextmanager
def watching(device: str) -> Iterator[None]:
    """Raise `DeviceLost` in place of any error of the block that leaves the device unusable."""
    try:
        yield
        if device != "cpu":  # work that is still under way may raise too
            torch.accelerator.synchronize(device)
    except Exception as error:
        if not isinstance(error, DeviceLost):
            raise_if_lost(device, error)
        raise


def raise_launch_errors(device: str, has_run_backward: bool) -> None:
    """Raise the error of any launch on an accelerator that nobody has checked.

    Waiting does not. A launch with an invalid grid only sets a flag on its own thread, which the
    next launch there reads. A backward has a thread of its own, so a tiny one runs too.
    """
    hidden: Any = torch._C
    with hidden.DisableTorchFunction(), hidden._DisableTorchDispatch(), hidden._DisableFuncTorch():
        leaf, root = _tiny_graph(device)
        if has_run_backward and torch.autograd.is_multithreading_enabled():
            torch.autograd.grad(root, leaf, leaf.data, retain_graph=True)
        leaf.data.neg_()


@cache
def _tiny_graph(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        return leaf, -leaf


def raise_if_lost(device: str, error: BaseException) -> None:
    """Raise `DeviceLost` if the device no longer works after this error.

    After an illegal access every later call fails too, which must not pass for refusals.
    """
    if device == "cpu":
        if not isinstance(error, torch.AcceleratorError):
            return
        # The kernel has moved its tensors to an accelerator itself.
        device = str(torch.accelerator.current_accelerator() or "cuda")
    for _ in range(2):  # each of the two threads may hold an error, which no later call must get
        with suppress(Exception):
            raise_launch_errors(device, has_run_backward=True)
    if not is_available(device):
        raise DeviceLost(f"{device} is unusable after {one_line(error)}") from error


def has_tf32(device: str) -> bool:
    return kind_of(device) == "cuda"


@contextmanager
def without_tf32(device: str) -> Iterator[None]:
    """Make float32 on CUDA mean float32, in torch, Triton and JAX.

    Torch has older flags and newer switches, and raises when a flag is read that disagrees with
    its switch, as `cudnn.flags()` does. So the flags are turned off too, where they are in use.
    """
    if not has_tf32(device):
        yield
        return
    global is_tf32_off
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
        if jax := sys.modules.get("jax"):
            stack.enter_context(jax.default_matmul_precision("highest"))
        was_off, is_tf32_off = is_tf32_off, True
        try:
            yield
        finally:
            is_tf32_off = was_off


def _restore(switch: Any, precision: str) -> None:
    """Set a precision switch back. One that followed its parent, at "none", goes on doing so."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
