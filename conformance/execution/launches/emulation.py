"""Emulated CUDA: code that asks for a GPU gets CPU tensors, and plausible answers to its queries.

Torch itself and gradconform are always told the truth, so nothing counts as a CUDA device.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils import _device, _triton

from conformance.after_import import after_import
from conformance.execution.launches.addresses import noting_addresses
from conformance.execution.launches.hooks import watch_launches
from conformance.execution.lines import is_user_calling

# An H100, but with few multiprocessors, so that a persistent kernel loops even on a small case.
_CARD = SimpleNamespace(
    name="NVIDIA H100 (emulated)",
    major=9,
    minor=0,
    multi_processor_count=8,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
_CUDA_VERSION = "12.8"
_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
# These take a device, though no primitive of their name does.
_FURTHER_FACTORIES = ("tensor", "as_tensor", "asarray", "new_tensor", "load")
_is_emulating = False


def emulate_cuda() -> None:
    """Let code that insists on CUDA run on the CPU, for the rest of this process.

    Call it before the kernels are imported. It does nothing where there is a GPU.
    """
    global _is_emulating
    if _is_emulating or torch.cuda.is_available():
        return
    _is_emulating = True
    _answer_queries()
    _move_to_the_cpu()
    _stand_in_for_streams()
    _autocast_on_the_cpu()
    _register_for_the_cpu()
    watch_launches()
    noting_addresses().__enter__()
    after_import("triton", _give_triton_a_driver)


def is_emulating() -> bool:
    return _is_emulating


def may_be_a_gap(error: BaseException) -> bool:
    """Return whether an error may come from something of CUDA that is not emulated."""
    kinds = AttributeError | ImportError | NotImplementedError | OSError
    return _is_emulating and (isinstance(error, kinds) or "CUDA" in str(error))


def _for_users(owner: Any, name: str, answer: Callable[..., Any]) -> None:
    """Make a function give this answer to the user's code, and its own to the rest."""
    real = getattr(owner, name)

    @wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        return (answer if is_user_calling() else real)(*args, **kwargs)

    setattr(owner, name, function)


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _answer_queries() -> None:
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": _CARD.name,
        "get_device_capability": (_CARD.major, _CARD.minor),
        "get_device_properties": _CARD,
        "mem_get_info": (_CARD.total_memory, _CARD.total_memory),
    }
    answers |= dict.fromkeys("init set_device synchronize reset_peak_memory_stats".split())
    for name, value in answers.items():
        _for_users(torch.cuda, name, _constant(value))
    _for_users(torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state())
    _for_users(torch.cuda, "set_rng_state", lambda state, *_, **__: torch.set_rng_state(state))
    for name in ("manual_seed", "manual_seed_all"):
        _for_users(torch.cuda, name, torch.default_generator.manual_seed)
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _constant(None))
    _for_users(torch.accelerator, "current_accelerator", _constant(torch.device("cuda")))
    for name in ("is_available", "device_count", "synchronize"):
        _for_users(torch.accelerator, name, _constant(answers[name]))
    _for_users(_triton, "has_triton", lambda: find_spec("triton") is not None)
    _for_users(torch.backends.cuda, "is_built", _constant(True))
    torch.version.__class__ = _Versions
    _for_users(torch.Tensor, "get_device", _constant(0))
    for name, value in {"is_cuda": True, "is_cpu": False, "device": _CUDA}.items():
        setattr(torch.Tensor, name, _property_for_users(name, value))


class _Versions(ModuleType):
    """The class of `torch.version`, in which the user's code finds a build for CUDA."""

    @property
    def cuda(self) -> str | None:
        return _CUDA_VERSION if is_user_calling() else vars(self)["cuda"]


def _property_for_users(name: str, value: Any) -> property:
    real, is_cpu = getattr(torch._C.TensorBase, name), vars(torch._C.TensorBase)["is_cpu"]

    def read(tensor: torch.Tensor) -> Any:
        return value if is_user_calling() and is_cpu.__get__(tensor) else real.__get__(tensor)

    return property(read)


def _without_cuda(value: Any) -> Any:
    """Return the CPU in place of a CUDA device or its name, and any other value as it is."""
    if isinstance(value, str):
        return "cpu" if value.partition(":")[0] == "cuda" else value
    return _CPU if isinstance(value, torch.device) and value.type == "cuda" else value


def _redirect(owner: Any, name: str) -> None:
    """Make a function take the CPU wherever it is given CUDA."""
    real = getattr(owner, name)

    @wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        kwargs = {key: _without_cuda(value) for key, value in kwargs.items() if key != "pin_memory"}
        if type(kwargs.get("device")) is int:
            kwargs["device"] = _CPU
        return real(*map(_without_cuda, args), **kwargs)

    if builtin := torch.jit._builtins._find_builtin(real):  # so that TorchScript still knows it
        torch.jit._builtins._register_builtin(function, builtin)
    setattr(owner, name, function)


def _move_to_the_cpu() -> None:
    _device._device_constructors()  # it remembers the real ones, which `with device:` then meets
    names = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if any(argument.name == "device" for argument in schema.arguments)
    }
    for name in [*(name for name in names if not name.startswith("_")), *_FURTHER_FACTORIES]:
        for owner in (torch, torch.fft, torch.Tensor):
            is_function = callable(getattr(owner, name, None)) and name != "device"
            if is_function and not isinstance(getattr(owner, name), type):
                _redirect(owner, name)
    _redirect(_device.DeviceContext, "__init__")
    to: Any = torch.Tensor.to

    def to_any_device(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        has_index = bool(args) and type(args[0]) is int
        return to(tensor, *((_CPU, *args[1:]) if has_index else args), **kwargs)

    torch.Tensor.to = to_any_device  # type: ignore[assignment, method-assign]
    for name in ("cuda", "pin_memory"):
        setattr(torch.Tensor, name, lambda tensor, *_, **__: tensor)
    torch.Generator = _generator_class()  # type: ignore[misc, assignment]


def _generator_class() -> type:
    real = torch.Generator

    class AnyGenerator(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return real(_without_cuda(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    return AnyGenerator("Generator", (real,), {"__module__": "torch"})


class _Finished(nullcontext[None]):
    """A stream, an event or a device guard. On the CPU, all work is done when it is asked about."""

    cuda_stream, idx, device = 0, 0, _CUDA
    record = synchronize = wait = wait_stream = wait_event = staticmethod(_constant(None))
    query, elapsed_time = staticmethod(_constant(True)), staticmethod(_constant(0.0))

    def record_event(self, event: Any = None) -> "_Finished":
        return event or self


def _stand_in_for_streams() -> None:
    stream = _Finished()
    for name in ("Stream", "Event", "device", "device_of"):
        getattr(torch.cuda, name).__new__ = _constant(stream)
    for name in ("current_stream", "default_stream", "stream", "set_stream"):
        _for_users(torch.cuda, name, _constant(stream))
    vars(torch._C)["_cuda_getCurrentRawStream"] = _constant(0)
    torch.Tensor.record_stream = _constant(None)  # type: ignore[method-assign]


def _autocast_on_the_cpu() -> None:
    start = torch.autocast.__init__

    def start_on_the_cpu(
        autocast: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda" and dtype is None:  # the CPU's default would be bfloat16
            is_nested = torch.is_autocast_enabled("cpu")
            dtype = torch.get_autocast_dtype("cpu") if is_nested else torch.float16
        start(autocast, _without_cuda(device_type), dtype, *args, **kwargs)

    torch.autocast.__init__ = start_on_the_cpu  # type: ignore[method-assign, assignment]
    for name in ("custom_fwd", "custom_bwd"):
        _redirect(torch.amp, name)
    is_enabled, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype
    _for_users(torch, "is_autocast_enabled", lambda *_, **__: is_enabled("cpu"))
    for name in ("get_autocast_dtype", "get_autocast_gpu_dtype"):
        _for_users(torch, name, lambda *_, **__: dtype_of("cpu"))


def _register_for_the_cpu() -> None:
    """Make a custom operator's CUDA kernel the one that CPU tensors get."""
    definition: Any = torch._library.custom_ops.CustomOpDef
    register, implement = definition.register_kernel, torch.library.Library.impl
    moved: set[tuple[str, Any]] = set()  # a kernel for the CPU does not replace these

    def register_kernel(operator: Any, device_types: Any, *args: Any, **kwargs: Any) -> Any:
        kinds = [device_types] if isinstance(device_types, str) else device_types
        kinds = kinds and list(dict.fromkeys(map(_without_cuda, kinds)))
        return register(operator, kinds, *args, **kwargs)

    def impl(library: Any, name: Any, fn: Any, dispatch_key: str = "", **kwargs: Any) -> Any:
        if dispatch_key == "CPU" and (library.ns, name) in moved:
            return None
        is_users = (getattr(fn, "__module__", None) or "").partition(".")[0] != "torch"
        if dispatch_key == "CUDA" and is_users:
            moved.add((library.ns, name))
            dispatch_key, kwargs = "CPU", kwargs | {"allow_override": True}
        return implement(library, name, fn, dispatch_key, **kwargs)

    definition.register_kernel = register_kernel
    torch.library.Library.impl = impl  # type: ignore[method-assign, assignment]


def _give_triton_a_driver() -> None:
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    properties = {
        "max_shared_mem": _CARD.shared_memory_per_block_optin,
        "max_num_regs": _CARD.regs_per_multiprocessor,
        "multiprocessor_count": _CARD.multi_processor_count,
        "warpSize": _CARD.warp_size,
    }
    target = GPUTarget("cuda", 10 * _CARD.major + _CARD.minor, _CARD.warp_size)
    answers = {
        "get_current_target": target,
        "get_current_device": 0,
        "get_current_stream": 0,
        "get_active_torch_device": _CUDA,
        "get_device_interface": torch.cuda,
        "get_device_capability": (_CARD.major, _CARD.minor),
    }
    utils = SimpleNamespace(get_device_properties=_constant(properties))
    methods = {name: _constant(value) for name, value in answers.items()}
    driver.set_active(SimpleNamespace(utils=utils, **methods))
