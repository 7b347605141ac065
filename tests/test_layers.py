"""The engine's imports follow the flow of data, and few places catch every exception."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import conformance

ROOT = Path(conformance.__file__).parent
# A part may import those before it.
LAYERS = """
    after_import process_trees
    errors crashes facts policy modes results profiles dtypes devices declaration
    trees boundary subclasses catalogue generator execution frameworks oracles inference checks
    trial reproducer plan explain search replay dropin api strategies storage reports settings
    known_failures audit compare runner bench cli __main__
""".split()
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
    assert {(name, each) for name, each in pairs if layer(each) > layer(name)} == set()


def test_there_is_no_import_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()


def test_no_two_files_or_classes_share_a_name():
    files = Counter(path.stem for path in FILES.values() if path.stem != "__init__")
    classes = Counter(
        node.name
        for path in FILES.values()
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef)
    )
    # A subcommand has the name of what it runs.
    assert [name for name, count in (files + classes).items() if count > 1] == ["replay"]


def test_few_places_catch_every_exception():
    broad = re.compile(r"except( \(?Exception| BaseException|:)|suppress\((Base)?Exception")
    catching = {name for name, path in FILES.items() if broad.search(path.read_text("utf-8"))}
    assert catching == {
        "audit.recorded_calls",
        "bench.benchmark",
        "boundary",
        "catalogue",
        "cli.audit",  # around the user's script
        "devices",
        "execution.child",
        "execution.dispatch",
        "execution.launches.hooks",  # around the self-test
        "execution.launches.interpreter",
        "frameworks.ranks.rank",
        "frameworks.ranks.given_group",
        "frameworks.ranks.whole",
        "reproducer.expressions",
        "runner.supervisor",
    }
