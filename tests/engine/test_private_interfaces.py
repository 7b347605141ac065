"""A change in torch that would make us see less is an error, and no pass."""

from contextlib import nullcontext

import pytest
import torch

import conformance
from conformance.audit.self_tests import require_audit_interfaces
from conformance.errors import InternalError
from conformance.execution import graph
from conformance.execution.private_interfaces import require_graph_interfaces
from tests.engine.kernels import assert_passes, quick, randn


@pytest.fixture(autouse=True)
def untested():
    require_graph_interfaces.cache_clear()


@pytest.mark.parametrize(
    ("name", "blind", "words"),
    [
        ("around_forwards", nullcontext, "autograd.Function"),
        ("around_backwards", nullcontext, "calls of backward"),
        ("is_native", lambda node: False, "written in C"),
        ("registered_with", lambda function: None, "torch.library"),
    ],
)
def test_a_check_stops_if_it_would_be_blind(monkeypatch, name, blind, words):
    monkeypatch.setattr(graph, name, blind)
    with pytest.raises(InternalError, match=words):
        quick(torch.sin, randn(3))


def test_the_callers_modes_do_not_reach_it():
    x = randn(3)
    with torch.inference_mode():
        assert_passes(quick(torch.sin, x))


@pytest.mark.parametrize(
    ("name", "changed", "words"),
    [
        ("callers.Callers.current", lambda self: "a caller", "recomputation"),
        ("self_tests.SHARING_NODE", "AddBackward9", "two branches"),
        ("saved_tensors._saved_names", lambda kind: [], "stock operators save"),
        ("self_tests.around_clipping", nullcontext, "clipping"),
    ],
)
def test_so_does_an_audit(monkeypatch, name, changed, words):
    require_audit_interfaces.cache_clear()
    monkeypatch.setattr(f"conformance.audit.{name}", changed)
    with pytest.raises(InternalError, match=words), conformance.record():
        pass
