"""Results laid out as operators by device and dtype, failures first, and by module."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.policy import BLOCKING, Verdict, urgency, worst
from conformance.results import Finding, Result

SHORT_DTYPES = {
    "float64": "f64",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "complex128": "c128",
    "complex64": "c64",
}
EVERY_DTYPE = "all"  # the one column of a device on which everything was skipped
_DTYPE_RANK = {dtype: rank for rank, dtype in enumerate(SHORT_DTYPES)}


class ResultKey(NamedTuple):
    """What makes a result the same one in another run."""

    op: str
    source: str
    call: int  # one test may check equally named kernels several times
    device: str
    dtype: str
    machine: str

    def __str__(self) -> str:
        origin = [self.source, f"call {self.call + 1}" if self.call else "", self.machine]
        details = ", ".join(filter(None, origin))
        return f"{self.op}  {self.device} {self.dtype}" + (f"  ({details})" if details else "")


def by_key(results: Iterable[Result]) -> dict[ResultKey, Result]:
    """Return the results by their keys. Those that are alike are numbered as further calls."""
    calls: Counter[ResultKey] = Counter()
    keyed = {}
    for result in results:
        first = ResultKey(result.op, result.source, 0, result.device, result.dtype, result.machine)
        keyed[first._replace(call=calls[first])] = result
        calls[first] += 1
    return keyed


class Column(NamedTuple):
    place: str  # the device, and the machine where there are several
    dtype: str

    @property
    def short_dtype(self) -> str:
        return SHORT_DTYPES.get(self.dtype, self.dtype)


@dataclass
class Row:
    """The results of one check of one operator."""

    op: str
    source: str  # the test that made the call; empty for a catalogue operator
    call: int
    cells: dict[Column, Result] = field(default_factory=dict)
    dtypes: dict[Column, list[str]] = field(default_factory=dict)  # that each cell stands for

    @property
    def origin(self) -> str:
        return f"{self.source} (call {self.call + 1})".strip() if self.call else self.source

    @property
    def family(self) -> str:
        return next((result.family for result in self.cells.values() if result.family), "")

    @property
    def formula(self) -> str:
        return next((result.formula for result in self.cells.values() if result.formula), "")

    @property
    def worst_first(self) -> list[Column]:
        return sorted(self.cells, key=lambda column: _urgency(self.cells[column]))

    @property
    def worst(self) -> Column:
        return self.worst_first[0]

    @property
    def faults(self) -> list[tuple[Finding, list[Column]]]:
        """Return for each failed check and target its first finding, and all its columns."""
        faults: dict[tuple[str, str], tuple[Finding, list[Column]]] = {}
        for column, result in self.cells.items():
            for finding in result.findings:
                _, columns = faults.setdefault((finding.check, finding.target), (finding, []))
                if column not in columns:
                    columns.append(column)
        return sorted(faults.values(), key=lambda fault: bool(fault[0].declaration))

    @property
    def needs_attention(self) -> bool:
        return self.cells[self.worst].verdict in BLOCKING | {"known"}


@dataclass
class Matrix:
    columns: list[Column]
    rows: list[Row]

    @property
    def places(self) -> dict[str, int]:
        """Return how many columns each device spans."""
        return Counter(column.place for column in self.columns)

    @property
    def dtypes(self) -> list[str]:
        lists = (dtypes for row in self.rows for dtypes in row.dtypes.values())
        return sorted(set().union(*lists), key=dtype_order)


def dtype_order(dtype: str) -> tuple[int, str]:
    return _DTYPE_RANK.get(dtype, len(_DTYPE_RANK)), dtype


def _urgency(result: Result) -> tuple[float, bool]:
    """Return a sort key by which sure faults come before those that may be deliberate."""
    return urgency(result.verdict), result.may_be_deliberate


def place_of(result: Result) -> str:
    return f"{result.device} ({result.machine})" if result.machine else result.device


def build_matrix(results: list[Result]) -> Matrix:
    used = {place_of(result) for result in results if result.verdict != "skipped" or result.timings}

    def column_of(result: Result) -> Column:
        place = place_of(result)
        return Column(place, result.dtype if place in used else EVERY_DTYPE)

    def column_order(column: Column) -> tuple[bool, str, tuple[int, str]]:
        return column.place not in used, column.place, dtype_order(column.dtype)

    grouped: dict[tuple[str, str, int], Row] = {}
    keyed = by_key(results).items()
    for key, result in sorted(keyed, key=lambda pair: column_order(column_of(pair[1]))):
        name, column = (key.op, key.source, key.call), column_of(result)
        row = grouped.setdefault(name, Row(*name))
        row.cells.setdefault(column, result)
        row.dtypes.setdefault(column, []).append(result.dtype)
    rows = [grouped[name] for name in sorted(grouped)]
    rows.sort(key=lambda row: (_urgency(row.cells[row.worst]), row.family))
    return Matrix(sorted({column for row in rows for column in row.cells}, key=column_order), rows)


@dataclass
class ModuleNode:
    """One module, with the kernels that it calls and the modules inside it."""

    path: str = ""
    class_name: str = ""
    uses: list[tuple[Result, int, int]] = field(default_factory=list)  # with its row and column
    # These two cover the modules inside it as well.
    verdict: Verdict = "skipped"
    is_wrong_in_step: bool = False
    children: dict[str, "ModuleNode"] = field(default_factory=dict)

    @property
    def in_order(self) -> list["ModuleNode"]:
        """Return the children by name, with layer 2 before layer 10."""
        names = sorted(self.children, key=lambda name: name.zfill(9) if name.isdecimal() else name)
        return [self.children[name] for name in names]


def module_tree(matrix: Matrix) -> ModuleNode:
    root = ModuleNode()
    for number, row in enumerate(matrix.rows):
        for column, result in row.cells.items():
            for position, location in enumerate(result.locations):
                node = root
                for name in filter(None, location.rpartition(" ")[0].split(".")):
                    path = f"{node.path}.{name}".removeprefix(".")
                    node = node.children.setdefault(name, ModuleNode(path))
                    node.class_name = node.class_name or result.module_classes.get(path, "")
                    node.verdict = worst([node.verdict, result.verdict])
                    node.is_wrong_in_step |= position < result.faulty_locations
                node.uses.append((result, number, matrix.columns.index(column)))
    return root
