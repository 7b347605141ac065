"""Helpers that launch a Triton kernel on CPU tensors, as a check would."""

import torch

from conformance.execution.launches.hooks import watch_launches
from conformance.execution.launches.launch_log import LaunchLog, launching

watch_launches()


def hazards_of(kernel, grid, *args, **kwargs):
    """Launch a kernel, and return the text of each hazard by its kind."""
    log = LaunchLog()
    with launching(log=log):
        kernel[grid](*args, **kwargs)
    return {
        hazard.kind: f"{hazard.claim} at {hazard.line}. {hazard.detail}" for hazard in log.hazards
    }


def line_of(kernel, marker):
    """Return the place of the kernel's line that ends with this comment, as a finding gives it."""
    (offset,) = [n for n, line in enumerate(kernel.raw_src) if line.endswith(f"# {marker}\n")]
    name = kernel.fn.__code__.co_filename.rpartition("/")[2]
    return f"{name}:{kernel.starting_line_number + offset}"


def same_bits(got, expected):
    both_nan = got.float().isnan() & expected.float().isnan()
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.itemsize]
    return bool(((got.view(bits) == expected.view(bits)) | both_nan).all())
