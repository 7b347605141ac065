"""Our rule beside three common ones, on correct stock torch kernels and on faults planted in them.

pytest benchmarks/test_calibration.py -s
"""

from statistics import mean

from tabulate import tabulate

from benchmarks.calibration.kernels import FAMILIES
from benchmarks.calibration.scoring import DTYPES, FAULTS, RULES, Point, check_fails
from conformance.dtypes import dtype_name

POINTS = 2520  # of four kernels each


def table(scores):
    rows = []
    for rule in RULES:
        right = [
            mean(
                each.caught[rule][fault] and not each.alarms[rule]
                for each in scores
                if fault in each.caught[rule]
            )
            for fault in FAULTS
        ]
        rows.append([rule, sum(each.alarms[rule] for each in scores), *right])
    return tabulate(rows, ["rule", "false alarms", *FAULTS], floatfmt=".1%", intfmt=",")


def test_no_false_alarm_in_ten_thousand_cases():
    scores = [score for number in range(POINTS) for score in Point(number).scores()]
    print(
        "\nA share counts the cases in which a rule passed the right gradient and failed the wrong."
    )
    print(f"\n{len(scores):,} cases at {POINTS:,} points\n{table(scores)}")
    for dtype in DTYPES:
        chosen = [each for each in scores if each.dtype == dtype]
        print(f"\n{dtype_name(dtype)}, {len(chosen):,} cases\n{table(chosen)}")
    alarms = [each.label for each in scores if each.alarms["gradconform"]]
    print(*alarms, sep="\n")
    assert len(scores) >= 10_000
    assert not alarms


def test_a_check_catches_a_gradient_scaled_by_a_few_roundoffs():
    calls = [(family, dtype) for family in FAMILIES for dtype in DTYPES]
    shares = {}
    for roundoffs in (16, 64):
        missed = [
            f"{family.name} {dtype_name(dtype)}"
            for family, dtype in calls
            if not check_fails(family, dtype, roundoffs)
        ]
        shares[roundoffs] = 1 - len(missed) / len(calls)
        print(f"\n1 + {roundoffs}u: caught by {shares[roundoffs]:.1%} of {len(calls)} quick checks")
        print("Missed:", missed)
    assert shares[16] >= 0.95 and shares[64] >= 0.99
