"""The device "sim", for machines without a GPU. docs/devices.md says what it can show.

With the folder above on PYTHONPATH, `import torch` brings it, in workers and reproducers too.
"""


def autoload():
    """The `torch.backends` entry point. Importing this module has done the work."""


import contextlib  # noqa: E402
import ctypes  # noqa: E402
import os  # noqa: E402
import types  # noqa: E402

import torch  # noqa: E402  (it looks `autoload` up, so that must be defined by now)

from simdevice.build import load_backend  # noqa: E402
from simdevice.primitives import OWN  # noqa: E402

NAME = "sim"


def lose():
    """As an illegal access does."""
    _control("lose")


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


def _synchronize(device=None):
    if _control("lost"):
        raise RuntimeError("sim error: device-side assert triggered")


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
        synchronize=_synchronize,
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
    return library


_backend = load_backend()
_backend.sim_control.restype = ctypes.c_int64
_registration = _install()  # it lasts as long as this object does
set_float64(os.environ.get("SIMDEVICE_FLOAT64") != "0")
