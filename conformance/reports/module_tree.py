"""The modules of an audited model, with the verdicts on what each of them calls."""

from dataclasses import dataclass, field

from conformance import policy
from conformance.policy import Verdict
from conformance.reports.matrix import Matrix
from conformance.results import Result


@dataclass
class ModuleNode:
    """One module, with the kernels that it calls and the modules inside it."""

    uses: list[tuple[Result, int, int]] = field(default_factory=list)  # with its row and column
    # These two cover the modules inside it as well.
    verdict: Verdict = "skipped"
    is_wrong_in_step: bool = False
    children: dict[str, "ModuleNode"] = field(default_factory=dict)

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
                    node.verdict = policy.worst([node.verdict, result.verdict])
                    node.is_wrong_in_step |= position < result.faulty_locations
                node.uses.append((result, number, matrix.columns.index(column)))
    return root
