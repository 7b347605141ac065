"""The engine's imports follow the flow of data, and few places catch every exception."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import conformance

ROOT = Path(conformance.__file__).parent
# A part may import those before it.
LAYERS = """
    errors crashes facts policy modes results profiles dtypes devices declaration trees boundary
    subclasses catalogue generator execution frameworks oracles inference checks trial
    reproducer findings search dropin api strategies storage reports runner audit bench timing cli
    __main__
""".split()
# A run ends by timing what it checked.
LATE_IMPORTS = {("runner.timings", "timing")}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "conformance":
        package = node.module.partition(".")[2]
        for each in node.names:
            member = f"{package}.{each.name}".lstrip(".")
            yield member if member in FILES else package
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


IMPORTS = {name: set(imports(ast.parse(path.read_bytes()))) for name, path in FILES.items()}


def layer(module):
    return LAYERS.index(module.partition(".")[0])


def test_no_import_runs_against_the_flow():
    pairs = {(name, each) for name in IMPORTS for each in IMPORTS[name]}
    assert {(name, each) for name, each in pairs if layer(each) > layer(name)} == LATE_IMPORTS


def test_there_is_no_import_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()


def test_few_places_catch_every_exception():
    broad = re.compile(r"except( \(?Exception| BaseException|:)|suppress\((Base)?Exception")
    catching = {name for name, path in FILES.items() if broad.search(path.read_text("utf-8"))}
    assert catching == {
        "audit.shield",
        "bench.plugin",
        "boundary",
        "catalogue",
        "cli.audit",  # around the user's script
        "devices",
        "execution.child",
        "execution.dispatch",
        "execution.pickling",
        "frameworks.ranks.rank",
        "frameworks.ranks.given_group",
        "frameworks.ranks.whole",
        "reproducer.contracts",  # in the text of a script
        "reproducer.copies",
        "runner.supervisor",
        "runner.timings",
    }
