"""The modules of an audited model, with the verdicts on what each of them calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance import policy
from conformance.policy import Verdict
from conformance.reports.matrix import Matrix


class Use(NamedTuple):
    op: str
    verdict: Verdict
    is_seen_here: bool  # a call from this module was wrong in the step
    row: int
    column: int


@dataclass
class Branch:
    uses: list[Use] = field(default_factory=list)
    children: dict[str, "Branch"] = field(default_factory=dict)

    def all_uses(self) -> Iterator[Use]:
        yield from self.uses
        for each in self.children.values():
            yield from each.all_uses()

    @property
    def verdict(self) -> Verdict:
        return policy.worst(each.verdict for each in self.all_uses())

    @property
    def is_seen_here(self) -> bool:
        return any(each.is_seen_here for each in self.all_uses())

    @property
    def in_order(self) -> list[tuple[str, "Branch"]]:
        """Layer 2 comes before layer 10."""
        return sorted(self.children.items(), key=lambda e: e[0].zfill(9 * e[0].isdecimal()))


def module_tree(matrix: Matrix) -> Branch:
    root = Branch()
    for number, row in enumerate(matrix.rows):
        for column, result in row.cells.items():
            for position, location in enumerate(result.locations):
                branch = root
                for name in filter(None, location.rpartition(" ")[0].split(".")):
                    branch = branch.children.setdefault(name, Branch())
                is_seen = position < result.faulty_locations
                use = Use(row.op, result.verdict, is_seen, number, matrix.columns.index(column))
                branch.uses.append(use)
    return root
