"""What the checks of a step have to say, with parameters named as briefly as they can be."""

from collections.abc import Iterable

from conformance.audit.step_comparison import EXAMPLE_ID
from conformance.results import Finding, in_words

_MOST_FINDINGS = 4  # of one check


class StepFindings:
    """The findings, remarks and unchecked things of one step's result."""

    def __init__(self, parameter_names: list[str]) -> None:
        self._by_kind: dict[tuple[str, str], Finding] = {}  # by check and kind
        self._prefix = _common_model(parameter_names)
        self.remarks: list[str] = []
        self.unreached: list[str] = []

    @property
    def findings(self) -> list[Finding]:
        return list(self._by_kind.values())

    def fail(
        self,
        check: str,
        kind: str,
        message: str,
        target: str,
        line: str,
        may_be_meant: bool = False,
    ) -> None:
        """Add a finding, unless there is one of this kind. A later step only repeats it."""
        if sum(key[0] == check for key in self._by_kind) < _MOST_FINDINGS:
            finding = Finding(check, message, self._short(target), case_id=EXAMPLE_ID, code=line)
            finding.declaration = f'allow="{check}"' if may_be_meant else ""
            self._by_kind.setdefault((check, kind), finding)

    def _short(self, name: str) -> str:
        return name.removeprefix(self._prefix)

    def listed(self, names: Iterable[str]) -> str:
        return in_words([f"`{self._short(name)}`" for name in names])


def _common_model(names: list[str]) -> str:
    """Return the model's name and a dot, if all parameters begin with them, and else nothing."""
    models = {name.partition(".")[0] for name in names if "." in name}
    return f"{models.pop()}." if len(models) == 1 else ""
