"""Which of the example's inputs and outputs have been judged, over all cases so far."""

from collections import Counter

from conformance.checks.case_result import Measurement
from conformance.policy import COARSEST_RESOLUTION


class Coverage:
    def __init__(self) -> None:
        self.inputs: list[str] = []  # those of the first case that was compared
        self.outputs: list[str] = []
        self.resolutions: dict[str, float] = {}  # the finest, by input
        self._judged_outputs: set[str] = set()
        self._due: Counter[str] = Counter()
        self._zeros: Counter[str] = Counter()

    def add(self, measurement: Measurement, outputs: list[str]) -> None:
        if not self.outputs:
            self.inputs, self.outputs = list(measurement.inputs), outputs
        self._due.update(measurement.inputs)
        self._zeros.update(measurement.zeros)
        self._judged_outputs |= measurement.outputs
        for name, resolution in measurement.resolutions.items():
            self.resolutions[name] = min(resolution, self.resolutions.get(name, resolution))

    def is_zero(self, name: str) -> bool:
        """As a bias before a norm has. One degenerate case does not show that."""
        return name not in self.resolutions and 2 * self._zeros[name] > self._due[name]

    @property
    def unjudged_inputs(self) -> list[str]:
        return [k for k in self.inputs if k not in self.resolutions and not self.is_zero(k)]

    @property
    def unjudged_outputs(self) -> list[str]:
        return [name for name in self.outputs if name not in self._judged_outputs]

    @property
    def resolution(self) -> float | None:
        """Return the coarsest among the example's inputs, or with no gradient among its outputs."""
        return max(
            filter(None, map(self.resolutions.get, self.inputs or self.outputs)), default=None
        )

    @property
    def coarse(self) -> list[str]:
        """Return the tensors in which even a gross error would have passed every case."""
        due = self.inputs or self.outputs
        return [name for name in due if self.resolutions.get(name, 0) > COARSEST_RESOLUTION]

    def is_resolved(self, wrong: frozenset[str]) -> bool:
        """Some gradient is, if there is any, and the others are too, or are zero or `wrong`."""
        has_some = bool(self.resolutions or wrong or (self.outputs and not self.inputs))
        return has_some and wrong.issuperset([*self.unjudged_inputs, *self.coarse])
