"""Torch keeps CUDA's precision switches in every build, so these need no GPU."""

import pytest
import torch
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.devices import without_tf32
from conformance.execution.torch_settings import TorchSettings

SWITCHES = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
WAYS = {
    "by default": lambda: None,
    "by the flag": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "by the level": lambda: torch.set_float32_matmul_precision("medium"),
    "by the switch": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "everywhere": lambda: setattr(backends, "fp32_precision", "tf32"),
}


@pytest.fixture(autouse=True)
def defaults():
    yield
    reset()


def reset():
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True
    for switch in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul):
        switch.fp32_precision = "none"


def settings():
    return [switch.fp32_precision for switch in (*SWITCHES, backends.mkldnn.matmul)]


@pytest.mark.parametrize("way", WAYS)
def test_tf32_is_off_inside_and_as_it_was_afterwards(way):
    WAYS[way]()
    before = settings()
    with pytest.raises(ZeroDivisionError), without_tf32("cuda:1"):
        assert all(switch.fp32_precision != "tf32" for switch in SWITCHES)
        assert not backends.cuda.matmul.allow_tf32
        with backends.cudnn.flags(enabled=False):  # as references that call `ctc_loss` do
            raise ZeroDivisionError
    assert settings() == before


@pytest.mark.parametrize("way", WAYS)
def test_a_new_process_would_get_the_same_switches(way):
    WAYS[way]()
    before, saved = settings()[:3], TorchSettings("cpu")
    reset()
    saved.apply()
    assert settings()[:3] == before


def test_and_the_same_algorithms():
    backends.cudnn.allow_tf32 = False
    torch.use_deterministic_algorithms(True, warn_only=True)
    with sdpa_kernel(SDPBackend.MATH):
        saved = TorchSettings("cpu")
    reset()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        saved.apply()
        assert backends.cuda.math_sdp_enabled() and not backends.cuda.flash_sdp_enabled()
    assert torch.is_deterministic_algorithms_warn_only_enabled() and not backends.cudnn.allow_tf32


def test_the_level_survives():
    torch.set_float32_matmul_precision("medium")
    with without_tf32("cuda"):
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == "medium"


def test_an_inherited_switch_still_follows_its_parent():
    backends.fp32_precision = "tf32"
    with without_tf32("cuda"):
        pass
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


def test_jax_multiplies_in_full_precision_inside():
    jax = pytest.importorskip("jax")

    def text():
        return str(jax.make_jaxpr(lambda x: x @ x)(jax.numpy.ones((2, 2))))

    with without_tf32("cuda"):
        assert "HIGHEST" in text()
    assert "HIGHEST" not in text()
