"""Compiled code inside a module. The first run compiles it."""

from pathlib import Path

import pytest
from torch.utils import cpp_extension

from tests.audit.steps import audit, model_of, modules, sine, verdicts


@pytest.fixture(scope="module")
def native():
    return cpp_extension.load("gradconform_native", [str(Path(__file__).with_name("native.cpp"))])


def test_a_cpp_node_is_listed_and_its_module_judged(native):
    results = audit(model_of(sine, lambda x: native.square(x)))
    assert verdicts(results) == {"Layer": "fail", "Sine": "pass", "CppNode<Square>": "inconclusive"}
    assert modules(results["Layer"]) == ["1"]


def test_a_raw_launch_is_traced_to_its_module(native):
    def launch(x):
        native.double_in_place(x)
        return x

    results = audit(model_of(sine, launch))
    assert verdicts(results) == {"Layer": "fail", "Sine": "pass"}
    assert modules(results["Layer"]) == ["1"]
