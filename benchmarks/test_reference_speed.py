"""Each reference at about 2^20 elements against its stock torch twin: ratio and growth.

pytest benchmarks/test_reference_speed.py -s
"""

from statistics import median

import torch
from tabulate import tabulate

from conformance.bench.benchmark import time_operator
from conformance.catalogue import load_operators
from conformance.reports.timing_tables import duration, pair_up

SIZES = (2**16, 2**20)
MEDIAN_TARGET, TO_EXPLAIN = 1.5, 5
HEADERS = ["operator", "elements", "ours", "torch", "ratio", "growth", "torch's", "growth ratio"]


def total(timing):
    return timing.forward_seconds + (timing.backward_seconds or 0)


def test_references_keep_up_with_torch():
    rows, without_twin = [], []
    for name, operator in load_operators(["reference"]).items():
        dtype = torch.float32 if torch.float32 in operator.dtypes else operator.dtypes[0]
        pairs = pair_up(time_operator(operator, "cpu", dtype, SIZES, seconds=0.25).timings)
        small, large = pairs[0], pairs[-1]
        if not (small.torch and large.torch):
            without_twin.append(name)
            continue
        ours, theirs = total(large.kernel), total(large.torch)
        growth, torch_growth = ours / total(small.kernel), theirs / total(small.torch)
        times = [duration(ours), duration(theirs), ours / theirs]
        rows.append([name, large.elements, *times, growth, torch_growth, growth / torch_growth])
    rows.sort(key=lambda row: -row[4])
    ratio, growth_ratio = (median(row[column] for row in rows) for column in (4, 7))
    print(f"\nForward and backward in float32, {torch.get_num_threads()} thread(s).")
    print(f"Growth is from about {SIZES[0]:,} elements to about {SIZES[1]:,}.")
    print(tabulate(rows, HEADERS, floatfmt=".2f", intfmt=","))
    print(f"Median of {len(rows)}: {ratio:.2f} times torch's time, {growth_ratio:.2f} its growth.")
    print(f"Above {TO_EXPLAIN} times:", [row[0] for row in rows if row[4] > TO_EXPLAIN])
    print("Without a twin to time:", without_twin)

    assert ratio <= MEDIAN_TARGET
    # A twin that is a mere view does not grow at all, so linear growth is always allowed.
    linear = SIZES[1] / SIZES[0]
    assert [row[0] for row in rows if row[5] > 3 * max(row[6], linear)] == []
