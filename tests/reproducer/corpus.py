"""Holding a reproducer against both twins of a pair from the fault corpus."""

import re

from tests.reproducer.finding import reproducer


def with_twin(source, faulty, repaired):
    """The same script, importing another class in place of the faulty one."""
    faulty, repaired = (getattr(each, "__self__", type(each)) for each in (faulty, repaired))
    swapped, count = re.subn(
        rf"^from \S+ import {faulty.__name__}$",
        f"from {repaired.__module__} import {repaired.__name__} as {faulty.__name__}",
        source,
        flags=re.MULTILINE,
    )
    assert count == 1
    return swapped


def assert_tells_twins_apart(pair, run_script, **overrides):
    options = {"check": pair.check, "reference": pair.reference, **pair.options, **overrides}
    source = reproducer(pair.faulty, *pair.arguments(), **options)
    assert "conformance" not in source
    assert "\nAssertionError: " in run_script(source), source
    repaired = run_script(with_twin(source, pair.faulty, pair.repaired))
    assert repaired == "", repaired + source
