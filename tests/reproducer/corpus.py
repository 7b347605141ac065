"""Holding a reproducer against both twins of a pair from the fault corpus."""

import re

import torch

from tests.reproducer.finding import reproducer


def definitions(faulty, repaired):
    """Return what the twins differ in: a function, a class, or a module's Function."""
    twins = [getattr(each, "__self__", each) for each in (faulty, repaired)]
    if not isinstance(faulty, torch.nn.Module):
        return twins
    if type(faulty) is not type(repaired):
        return map(type, twins)
    held = ([getattr(v, "__self__", v) for v in vars(each).values()] for each in twins)
    return [next(each for each in values if isinstance(each, type)) for values in held]


def with_twin(source, faulty, repaired):
    """Return the same script, importing another definition in place of the faulty one."""
    faulty, repaired = definitions(faulty, repaired)
    swapped, count = re.subn(
        rf"^from \S+ import {faulty.__name__}$",
        f"from {repaired.__module__} import {repaired.__name__} as {faulty.__name__}",
        source,
        flags=re.MULTILINE,
    )
    assert count == 1
    return swapped


def after_the_example(source, kernel):
    """Return the same script, with an earlier call that has the example's options."""
    earlier = f"{kernel}(x.detach().requires_grad_()).sum().backward()"
    return source.replace("\nreproduce()", f"\n{earlier}\nreproduce()")


def assert_tells_twins_apart(pair, run_script, **overrides):
    options = {"check": pair.check, "reference": pair.reference, **pair.options, **overrides}
    source = reproducer(pair.faulty, *pair.arguments(), **options)
    if pair.kind == "stale cache":  # it takes the example's call, which no fresh process has made
        source = after_the_example(source, pair.faulty.__name__)
    header = " ".join(line[2:] for line in source.splitlines() if line.startswith("# "))
    is_in_no_single_entry = "Tied entries" in header or "On average" in header
    needs_replay = pair.check in ("mutation", "memory", "state") or is_in_no_single_entry
    assert needs_replay or "conformance" not in source
    absent = () if needs_replay else ("conformance", "pytest")
    raised = re.search(r"It raises (\w+): ", header)
    assert f"\n{raised[1] if raised else 'AssertionError'}: " in run_script(source, absent), source
    repaired = run_script(with_twin(source, pair.faulty, pair.repaired), absent)
    assert repaired == "", repaired + source
