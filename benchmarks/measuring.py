"""The time and the memory that a call takes."""

import os
import time
from itertools import accumulate

from torch.autograd.profiler import profile


def seconds(call, *args, clock=time.process_time):
    """Return the time of one call. Other work on the machine disturbs processor time least."""
    started = clock()
    call(*args)
    return clock() - started


def peak_bytes(call):
    """Return the most memory that torch held at once, of what it allocated during the call."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs to stderr
    with profile(profile_memory=True) as profiler:
        call()
    events = [each for each in profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(accumulate(each.nbytes() for each in events))
