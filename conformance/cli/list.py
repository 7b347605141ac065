"""List the operators of the installed catalogues."""

import argparse
import json
from typing import Any

from tabulate import tabulate

from conformance.settings import DTYPES, load_settings
from pytest_gradconform import OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print an array of objects")
    parser.add_argument("--catalogue", **OPTIONS["catalogue"]).help = "list this catalogue"


def run(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    from conformance.dtypes import dtype_name
    from conformance.runner.cells import installed_operators

    operators: list[dict[str, Any]] = [
        {
            "name": operator.name,
            "family": operator.family,
            "dtypes": [dtype_name(dtype) for dtype in operator.dtypes],
            "order": operator.order,
            "formula": operator.formula,
        }
        for operator in installed_operators(settings).values()
    ]
    if arguments.json:
        print(json.dumps(operators, indent=2))
    else:
        rows = [[op["name"], op["family"], _brief(op["dtypes"]), op["order"]] for op in operators]
        print(tabulate(rows, ["operator", "family", "dtypes", "order"], disable_numparse=True))
    return 0


def _brief(dtypes: list[str]) -> str:
    real = frozenset(name for name in DTYPES if "complex" not in name)
    names = {frozenset(DTYPES): "all", real: "real"}
    return names.get(frozenset(dtypes), " ".join(dtypes))
