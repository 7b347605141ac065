"""Finding two programs of one launch that access an element in no defined order.

The programs run one after another, and accesses are numbered as they happen. So an access is
another program's exactly if its number is below that of the running program's first.

Locks and counters order accesses. Each atomic on an integer scalar ends an *epoch* of its program.
It passes on, to whichever program next uses that address, every epoch that it knows to be over.
"""

from typing import NamedTuple

import numpy as np

_MOST_DEFERRED = 4096  # loads of one storage, which matter only once something stores into it


class Access(NamedTuple):
    kind: str  # "load", "store" or "atomic"
    line: str
    program: tuple[int, ...]
    epoch: int


class AccessOrder:
    """The accesses of one launch so far, and which of them the running program must come after."""

    def __init__(self) -> None:
        self.accesses = [Access("", "", (), 0)]  # the number 0 stands for none
        self.program: tuple[int, ...] = ()
        self._first_own, self._epoch = 1, 0
        # Sets of epochs, each as the bits of an integer
        self._over = 0
        self._passed_on: dict[int, int] = {}  # by address

    def start(self, program: tuple[int, ...]) -> None:
        self.program, self._first_own, self._over = program, len(self.accesses), 0
        self._epoch += 1

    def add(self, kind: str, line: str) -> int:
        """Record an access of the running program, and return its number."""
        self.accesses.append(Access(kind, line, self.program, self._epoch))
        return len(self.accesses) - 1

    def synchronise(self, address: int) -> None:
        self._over |= self._passed_on.get(address, 0) | 1 << self._epoch
        self._passed_on[address] = self._over
        self._epoch += 1

    def unordered(self, numbers: np.ndarray) -> Access | None:
        """Return one of these accesses that may as well happen after the present one."""
        others = numbers[(numbers > 0) & (numbers < self._first_own)]
        for number in np.unique(others) if others.size else ():
            if not self._over >> self.accesses[number].epoch & 1:
                return self.accesses[number]
        return None


class StorageAccesses:
    """For each element of one storage, the number of its first load and of its latest writes."""

    def __init__(self, order: AccessOrder, elements: int) -> None:
        self._order, self._elements = order, elements
        self._numbers: dict[str, np.ndarray] = {}  # by kind of access
        self._deferred: list[tuple[np.ndarray, int]] = []

    def load(self, positions: np.ndarray, number: int) -> Access | None:
        """Record a load, and return an access that it races with."""
        self._deferred.append((positions, number))
        if len(self._deferred) > _MOST_DEFERRED:
            self._record_loads()
        return self._rival("store", positions) or self._rival("atomic", positions)

    def write(
        self, kind: str, positions: np.ndarray, is_changed: np.ndarray, number: int
    ) -> Access | None:
        """Record a store or an atomic, and return an access that it races with.

        Programs may all store the same value, or store what another has loaded.
        """
        self._record_loads()
        changed = positions[is_changed]
        if kind == "store":
            rival = self._rival("store", changed) or self._rival("atomic", positions)
        else:
            rival = self._rival("store", positions)
        self._numbers_of(kind)[positions] = number
        return rival or self._rival("load", changed)

    def _rival(self, kind: str, positions: np.ndarray) -> Access | None:
        numbers = self._numbers.get(kind)
        return None if numbers is None else self._order.unordered(numbers[positions])

    def _record_loads(self) -> None:
        for positions, number in self._deferred:
            numbers = self._numbers_of("load")
            numbers[positions[numbers[positions] == 0]] = number
        self._deferred.clear()

    def _numbers_of(self, kind: str) -> np.ndarray:
        if kind not in self._numbers:
            self._numbers[kind] = np.zeros(self._elements, np.int32)
        return self._numbers[kind]
