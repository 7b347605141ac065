"""The installed catalogues are found through their entry points."""

from collections.abc import Sequence
from difflib import get_close_matches
from importlib.metadata import entry_points

from conformance.declaration.operator import Operator
from conformance.errors import UsageError, one_line

GROUP = "gradconform.catalogues"
OPTIONAL_GROUP = "gradconform.optional_catalogues"  # loaded only when asked for by name


def load_operators(catalogues: Sequence[str] = ()) -> dict[str, Operator]:
    """Return by name the operators of the named catalogues, or of all but the optional ones."""
    standard = {point.name: point for point in entry_points(group=GROUP)}
    known = standard | {point.name: point for point in entry_points(group=OPTIONAL_GROUP)}
    operators: dict[str, Operator] = {}
    for name in dict.fromkeys(catalogues or sorted(standard)):
        if name not in known:
            raise UsageError(f"unknown catalogue {name!r}; installed: {', '.join(sorted(known))}")
        try:
            loaded = list(known[name].load())
        except Exception as error:
            raise UsageError(f"catalogue {name!r} cannot be loaded: {one_line(error)}") from error
        for operator in loaded:
            if not isinstance(operator, Operator):
                raise UsageError(f"catalogue {name!r} holds {operator!r}, which is no Operator")
            if operator.name in operators:
                raise UsageError(f"catalogue {name!r} declares {operator.name!r} a second time")
            operators[operator.name] = operator
    return operators


def find_operator(name: str, catalogues: Sequence[str] = ()) -> Operator:
    """Return the operator of this name. Raises UsageError, with a hint, if there is none."""
    operators = load_operators(catalogues)
    if name not in operators:
        close = get_close_matches(name, operators, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "see `gradconform list`"
        raise UsageError(f"unknown operator {name!r}; {hint}")
    return operators[name]
