"""The modules of an audited model, with the verdicts on what each of them calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance import policy
from conformance.policy import Verdict
from conformance.reports.matrix import Matrix


class KernelUse(NamedTuple):
    """A kernel that a module calls, and where its result is in the matrix."""

    op: str
    verdict: Verdict
    is_wrong_in_step: bool  # in a call from this module
    row: int
    column: int


@dataclass
class ModuleNode:
    """One module, with the kernels that it calls and the modules inside it."""

    uses: list[KernelUse] = field(default_factory=list)
    children: dict[str, "ModuleNode"] = field(default_factory=dict)

    def all_uses(self) -> Iterator[KernelUse]:
        yield from self.uses
        for child in self.children.values():
            yield from child.all_uses()

    @property
    def verdict(self) -> Verdict:
        return policy.worst(use.verdict for use in self.all_uses())

    @property
    def is_wrong_in_step(self) -> bool:
        return any(use.is_wrong_in_step for use in self.all_uses())

    @property
    def in_order(self) -> list[tuple[str, "ModuleNode"]]:
        """Return the children by name, with layer 2 before layer 10."""
        names = sorted(self.children, key=lambda name: name.zfill(9) if name.isdecimal() else name)
        return [(name, self.children[name]) for name in names]


def module_tree(matrix: Matrix) -> ModuleNode:
    root = ModuleNode()
    for number, row in enumerate(matrix.rows):
        for column, result in row.cells.items():
            for position, location in enumerate(result.locations):
                node = root
                for name in filter(None, location.rpartition(" ")[0].split(".")):
                    node = node.children.setdefault(name, ModuleNode())
                is_wrong = position < result.faulty_locations
                use = KernelUse(
                    row.op, result.verdict, is_wrong, number, matrix.columns.index(column)
                )
                node.uses.append(use)
    return root
