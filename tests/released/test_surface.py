"""The names, parameters and flags of each release still exist, and take the same calls."""

import inspect
import re
from importlib import import_module
from inspect import Parameter

import pytest

import conformance
from conformance.cli import main
from tests.released.frozen import RELEASES, read_json

SURFACES = [read_json(release / "surface.json") for release in RELEASES]
SURFACE = {}  # for each name, what any release has, the earlier first
for surface in SURFACES:
    for name, words in surface.items():
        SURFACE[name] = list(dict.fromkeys([*SURFACE.get(name, ()), *words]))
COMMANDS = [name for name in SURFACE if name.startswith("gradconform ")]
NAMES = [name for name in SURFACE if name not in COMMANDS]
# surface.json lists parameters in order, but not how many of them could be given by position.
POSITIONAL = {
    "assert_conforms": 2,
    "check": 2,
    "check_operator": 1,
    "Draw": 3,
    "Operator": 2,
    "Floats": 1,
    "Indices": 1,
    "Mask": 1,
    "gradcheck": 2,
    "gradgradcheck": 3,
}
# The manual never showed these. The engine finds them out, so they are no part of a declaration.
DISCOVERED = """
    adapters bystanders captured differentiable_outputs drops_tangents free_tensors generators
    lender parameter_specs recorded redeclare supplied_modes takes_func_transforms unshared
    unvaried
"""
UNDOCUMENTED = {"Operator": set(DISCOVERED.split())}
DECLARATION = {
    "domain": "Domain DomainFunction Extent",
    "draw": "ASSUMPTION Axis BLOCKS Draw EXAMPLE EXTENTS Label OutsideDomain Value",
    "operator": "Analytic Contract Operator",
    "specs": "EXTREMES Floats Indices Mask Spec spec_kind",
}


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_exported_with_its_parameters(name):
    assert name in conformance.__all__
    exported = getattr(conformance, name)
    if not SURFACE[name]:
        assert issubclass(exported, Exception)
        return
    parameters = inspect.signature(exported).parameters
    assert set(SURFACE[name]) - set(parameters) == UNDOCUMENTED.get(name, set())
    required = [
        each.name
        for each in parameters.values()
        if each.default is Parameter.empty
        and each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    ]
    for surface in SURFACES:
        assert [each for each in required if each not in surface.get(name, required)] == []


@pytest.mark.parametrize(("name", "count"), POSITIONAL.items())
def test_positional_parameters_keep_their_places(name, count):
    parameters = inspect.signature(getattr(conformance, name)).parameters.values()
    positional = [each.name for each in parameters if each.kind < Parameter.KEYWORD_ONLY]
    assert positional[:count] == SURFACE[name][:count]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="^0$"):
        main([command.removeprefix("gradconform "), "--help"])
    # Only where a flag is defined: another flag's help may mention one that is gone.
    defined = re.findall(r"^  (?:-\w[^,\n]*, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert [flag for flag in SURFACE[command] if flag not in defined] == []


@pytest.mark.parametrize("module", DECLARATION)
def test_a_declaration_module_keeps_its_names(module):
    found = import_module(f"conformance.declaration.{module}")
    assert [name for name in DECLARATION[module].split() if not hasattr(found, name)] == []
