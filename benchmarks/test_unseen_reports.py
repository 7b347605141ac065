"""Models of public reports that are outside the fault corpus, each from its ordinary example.

pytest benchmarks/test_unseen_reports.py -s
"""

from cases.faults.unseen.pairs import UNSEEN


def test_unseen_reports():
    missed = [pair.name for pair in UNSEEN if not pair.run(pair.faulty).findings]
    alarms = [pair.name for pair in UNSEEN if pair.run(pair.repaired).findings]
    print(f"\ncaught {len(UNSEEN) - len(missed)} of {len(UNSEEN)}; missed: {missed}")
    assert not alarms
