"""The most memory that one forward and backward hold at once, beyond inputs and cotangents."""

import os
from itertools import accumulate

import torch
from torch.autograd.profiler import profile

from conformance.bench.workload import Workload


def peak_bytes(workload: Workload) -> int | None:
    """Return the peak as torch's allocator counts it, or None on a device with no count."""

    def one_round() -> None:
        workload.forward()
        workload.collect_outputs()
        workload.backward()
        workload.release()

    workload.prepare_forward()
    device = torch.device(workload.device)
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
        # The CPU allocator keeps no total, but tells the profiler of each allocation and release.
        with profile(profile_memory=True) as profiler:
            one_round()
        assert profiler.kineto_results
        events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(accumulate((event.nbytes() for event in events), initial=0))
    allocator = torch.get_device_module(device)
    if not hasattr(allocator, "max_memory_allocated"):
        return None
    allocator.reset_peak_memory_stats(device)
    before = allocator.memory_allocated(device)
    one_round()
    return allocator.max_memory_allocated(device) - before
