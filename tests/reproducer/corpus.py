"""Holding a reproducer against both twins of a pair from the fault corpus."""

import re

import torch

from tests.reproducer.finding import reproducer


def definitions(faulty, repaired):
    """What the twins differ in: a function, a class, or the Function that a module is given."""
    twins = [getattr(each, "__self__", each) for each in (faulty, repaired)]
    if not isinstance(faulty, torch.nn.Module):
        return twins
    if type(faulty) is not type(repaired):
        return map(type, twins)
    held = ([getattr(v, "__self__", v) for v in vars(each).values()] for each in twins)
    return [next(each for each in values if isinstance(each, type)) for values in held]


def with_twin(source, faulty, repaired):
    """The same script, importing another definition in place of the faulty one."""
    faulty, repaired = definitions(faulty, repaired)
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
