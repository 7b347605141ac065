"""Results laid out as operators by device and dtype, failures first."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.policy import BLOCKING, urgency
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


class Cell(NamedTuple):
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


def by_cell(results: Iterable[Result]) -> dict[Cell, Result]:
    calls: Counter[Cell] = Counter()
    cells = {}
    for result in results:
        first = Cell(result.op, result.source, 0, result.device, result.dtype, result.machine)
        cells[first._replace(call=calls[first])] = result
        calls[first] += 1
    return cells


class Column(NamedTuple):
    place: str  # the device, and the machine where there are several
    dtype: str

    @property
    def short_dtype(self) -> str:
        return SHORT_DTYPES.get(self.dtype, self.dtype)


@dataclass
class Row:
    op: str
    origin: str  # the test that made the call; empty for a catalogue operator
    cells: dict[Column, Result] = field(default_factory=dict)

    @property
    def family(self) -> str:
        return next((result.family for result in self.cells.values() if result.family), "")

    @property
    def formula(self) -> str:
        return next((result.formula for result in self.cells.values() if result.formula), "")

    @property
    def worst(self) -> Column:
        return min(self.cells, key=lambda column: _urgency(self.cells[column]))

    @property
    def faults(self) -> list[tuple[Finding, list[Column]]]:
        """Each check and target that failed: its first finding, and every column that has it."""
        faults: dict[tuple[str, str], tuple[Finding, list[Column]]] = {}
        for column, result in self.cells.items():
            for finding in result.findings:
                _, columns = faults.setdefault((finding.check, finding.target), (finding, []))
                if column not in columns:
                    columns.append(column)
        return sorted(faults.values(), key=lambda each: bool(each[0].declaration))

    @property
    def needs_attention(self) -> bool:
        return self.cells[self.worst].verdict in BLOCKING | {"known"}


@dataclass
class Matrix:
    columns: list[Column]
    rows: list[Row]

    @property
    def places(self) -> dict[str, int]:
        """How many columns each device spans."""
        return Counter(column.place for column in self.columns)


def _urgency(result: Result) -> tuple[float, bool]:
    """Sure faults come before those that may be deliberate."""
    return urgency(result.verdict), result.may_be_deliberate


def place_of(cell: Cell | Result) -> str:
    return f"{cell.device} ({cell.machine})" if cell.machine else cell.device


def build_matrix(results: Iterable[Result]) -> Matrix:
    cells = by_cell(results)
    used = {place_of(r) for r in cells.values() if r.verdict != "skipped" or r.timings}

    def column_order(column: Column) -> tuple[bool, str, int, str]:
        rank = _DTYPE_RANK.get(column.dtype, len(_DTYPE_RANK))
        return column.place not in used, column.place, rank, column.dtype

    grouped: dict[tuple[str, str, int], dict[Column, Result]] = defaultdict(dict)
    for cell, result in cells.items():
        place = place_of(cell)
        column = Column(place, cell.dtype if place in used else EVERY_DTYPE)
        grouped[cell.op, cell.source, cell.call].setdefault(column, result)
    rows = [
        Row(
            op,
            f"{source} (call {call + 1})".strip() if call else source,
            {column: found[column] for column in sorted(found, key=column_order)},
        )
        for (op, source, call), found in sorted(grouped.items())
    ]
    rows.sort(key=lambda row: (_urgency(row.cells[row.worst]), row.family))
    return Matrix(sorted({column for row in rows for column in row.cells}, key=column_order), rows)
