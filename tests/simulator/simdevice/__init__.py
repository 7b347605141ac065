"""The device "sim", for machines without a GPU. docs/devices.md says what it can show.

With the folder above on PYTHONPATH, `import torch` brings it, in workers and reproducers too.
"""


def autoload():
    """The `torch.backends` entry point. Importing this module has done the work."""


import contextlib  # noqa: E402
import ctypes  # noqa: E402
import os  # noqa: E402
import types  # noqa: E402
from unittest import mock  # noqa: E402

import torch  # noqa: E402  (it looks `autoload` up, so that must be defined by now)

from simdevice.build import load_backend  # noqa: E402
from simdevice.primitives import OWN, lstm  # noqa: E402

NAME = "sim"
CACHE_BYTES = 2**18


def lose():
    """As an illegal access does."""
    _control("lose")


def load_vectors(tensor):
    """Read 16 bytes at a time. From any other alignment, that loses the device."""
    _control("load", tensor.data_ptr())


def launch(blocks):
    """Launch a grid without checking it. The next launch raises if it was empty or too large."""
    _control("launch", blocks)


def waits():
    """Return how often the host has waited for the device, or has read a value from it."""
    return _control("waits")


@contextlib.contextmanager
def capturing():
    """As while a graph is captured, when nothing may wait for the device."""
    before = waits()
    with mock.patch.object(torch.sim, "is_current_stream_capturing", lambda: True):
        yield
    if waits() > before:
        raise RuntimeError("sim error: operation not permitted when stream is capturing")


def recover():
    """From a device-side assertion, which a real device cannot."""
    _control("recover")


def set_float64(is_supported):
    """Without it, allocating float64 raises TypeError, as on MPS."""
    _control("float64", is_supported)


def limit_memory(nbytes=2**62):
    _control("limit", nbytes)


def _control(what, value=0):
    return _backend.sim_control(what.encode(), ctypes.c_int64(value))


def _host_primitives():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    every = torch._C._dispatch_get_all_op_names()
    names = {n[6:] for n in every if n.startswith("aten::") and has_kernel(n, "CPU")}
    names |= {"copy_", "convolution", "convolution_backward"}
    return names - {"empty.memory_format", "empty_strided", "_fused_sdp_choice", *OWN}


def _install():
    names = [each.encode() for each in _host_primitives()]
    torch.utils.rename_privateuse1_backend(NAME)
    _backend.sim_install((ctypes.c_char_p * (len(names) + 1))(*names, None))
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device=lambda device: contextlib.nullcontext(),
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda device=None: "a simulated device",
        get_device_properties=lambda device=None: types.SimpleNamespace(L2_cache_size=CACHE_BYTES),
        synchronize=torch.accelerator.synchronize,
        is_current_stream_capturing=lambda: False,
        manual_seed=lambda seed: generator.manual_seed(seed),
        manual_seed_all=lambda seed: generator.manual_seed(seed),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        memory_allocated=lambda device=None: _control("held"),
        max_memory_allocated=lambda device=None: _control("peak"),
        reset_peak_memory_stats=lambda device=None: _control("reset peak"),
    )
    torch._register_device_module(NAME, module)
    generator = torch.Generator(NAME)
    library = torch.library.Library("aten", "IMPL")
    for name, primitive in OWN.items():
        library.impl(name, primitive, "PrivateUse1")
    library.impl("lstm.input", lstm, "AutogradPrivateUse1")
    return library


_backend = load_backend()
_backend.sim_control.restype = ctypes.c_int64
_registration = _install()  # it lasts as long as this object does
set_float64(os.environ.get("SIMDEVICE_FLOAT64") != "0")
