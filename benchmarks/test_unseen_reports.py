"""Models of public reports that are outside the fault corpus, each from its ordinary example.

pytest benchmarks/test_unseen_reports.py -s
"""

import pytest

from cases.faults.unseen import pairs as first
from cases.faults.unseen_2 import pairs as second


@pytest.mark.parametrize("pairs", [first.UNSEEN, second.UNSEEN], ids=["set 1", "set 2"])
def test_unseen_reports(pairs):
    missed = [pair.name for pair in pairs if not pair.run(pair.faulty).findings]
    alarms = [pair.name for pair in pairs if pair.run(pair.repaired).findings]
    print(f"\ncaught {len(pairs) - len(missed)} of {len(pairs)}; missed: {missed}")
    assert not alarms
