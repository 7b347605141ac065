"""The memory of an interpreted launch, in which every access is held against its own tensor.

Each argument gets a range of 2**48 addresses to itself. So a pointer tells which tensor it was
derived from, however far it has strayed, and no access can reach anything else in the process.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from os.path import basename
from typing import Any

import numpy as np
import torch

from conformance.execution.launches.formats import TORCH_DTYPES, decoded, encoded, memory_dtype
from conformance.execution.launches.launch_log import Hazard, Launch, LaunchLog, Uninterpretable
from conformance.execution.launches.races import Access, AccessOrder, StorageAccesses
from conformance.generator.layouts import own_bytes

_RANGE_BITS = 48
_ALIGNMENT = 128  # bytes; an address keeps its real remainder
_MOST_POLLS = 1000  # of one address, with nothing changing
_VERBS = {"load": "loads", "store": "stores", "atomic": "updates"}
_NOT_THE_KERNELS = ("conformance.", "triton.")

Lanes = np.ndarray | slice  # some of the lanes that a mask has left active


def kernel_line() -> str:
    """Return the innermost line of the user's Triton code that is running, as in "norm.py:12"."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(_NOT_THE_KERNELS) and frame.f_back:
        frame = frame.f_back
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Region:
    """The memory that one pointer argument may reach. For a view, that is all of its base."""

    def __init__(self, number: int, name: str, tensor: torch.Tensor, nominal: torch.dtype) -> None:
        self.name, self.storage = name, tensor.untyped_storage()
        self.is_widened = nominal != tensor.dtype  # then it holds float64, and is addressed as not
        self.nominal, self._shrink = nominal, tensor.itemsize // nominal.itemsize
        self._first_byte, size = own_bytes(self.storage)
        size = min(size, self.storage.nbytes() - self._first_byte)  # it may have been resized
        self._real = self.storage.data_ptr() + self._first_byte
        self._bytes = memoryview((ctypes.c_char * max(size, 0)).from_address(self._real))
        middle = number << _RANGE_BITS | 1 << _RANGE_BITS - 1
        self.start = middle + self._real % _ALIGNMENT
        self.end = self.start + len(self._bytes) // self._shrink
        self.pointer = self.address_of(torch._C.TensorBase.data_ptr(tensor) or self._real)
        self._arrays: dict[str, np.ndarray] = {}

    def address_of(self, real: Any) -> Any:
        """Return the address that the kernel sees, for a real one."""
        return self.start + (real - self._real) // self._shrink

    def array(self, element: str) -> np.ndarray:
        """Return the memory as a flat array of the bits of such elements."""
        if element not in self._arrays:
            dtype = memory_dtype("fp64" if self.is_widened else element)
            if self.is_widened and TORCH_DTYPES.get(element) != self.nominal:
                raise Uninterpretable(f"`{self.name}` is read as another type")
            if self._real % dtype.itemsize:
                raise Uninterpretable(f"`{self.name}` is not aligned for {element}")
            count = len(self._bytes) // dtype.itemsize
            self._arrays[element] = np.frombuffer(self._bytes, dtype, count)
        return self._arrays[element]

    def read(self, element: str, indices: np.ndarray) -> np.ndarray:
        bits = self.array(element)[indices]
        return bits if self.is_widened else decoded(bits, element)

    def write(self, element: str, indices: np.ndarray, values: np.ndarray) -> None:
        self.array(element)[indices] = values if self.is_widened else encoded(values, element)

    def positions(self, indices: np.ndarray, itemsize: int) -> np.ndarray:
        """Return where these elements lie in the storage, which other arguments may share."""
        return indices + self._first_byte // itemsize


class LaunchMemory:
    """Loads, stores and atomics. A lane outside its tensor is left out, and is a hazard."""

    def __init__(self, launch: Launch, log: LaunchLog | None) -> None:
        self._launch, self._log = launch, log
        self._regions: dict[int, Region] = {}
        self.order = AccessOrder()
        self.finds_races = False
        self._accesses: dict[tuple[int, int], StorageAccesses] = {}
        self._stored: dict[tuple[Region, str], str] = {}  # the first line that stores into each
        self._loaded: set[int] = set()  # storages
        self.updates: dict[int, tuple[str, str]] = {}  # as in `LaunchLog.last_updates`
        self._polled, self._polls = 0, 0

    def region_for(self, name: str, tensor: torch.Tensor) -> Region:
        number, nominal_dtype = len(self._regions) + 1, self._launch.nominal_dtype
        nominal = nominal_dtype(tensor) if nominal_dtype else tensor.dtype
        self._regions[number] = Region(number, name, tensor, nominal)
        return self._regions[number]

    def pointers_from(
        self, addresses: np.ndarray, find_tensor: Callable[[int], torch.Tensor | None]
    ) -> np.ndarray:
        """Return the pointers for some integers, which may be real addresses from a table."""
        pointers = addresses.astype(np.uint64)
        for real in map(int, np.unique(pointers[pointers >> np.uint64(_RANGE_BITS) == 0])):
            if (tensor := find_tensor(real)) is not None:
                self._launch.tensors.append(tensor)
                region = self.region_for("a tensor from a table of pointers", tensor)
                pointers[addresses == real] = region.address_of(real)
        return pointers

    def load(self, pointers: np.ndarray, element: str, into: np.ndarray, is_volatile: bool) -> None:
        """Read through a flat array of pointers."""
        for region, lanes, indices in self._located("load", pointers, element):
            into[lanes] = region.read(element, indices)
            self._loaded.add(region.storage._cdata)
            if is_volatile:
                self._synchronise(pointers, is_changed=False)
            elif self.finds_races:
                accesses, positions = self._accesses_of(region, element, indices)
                rival = accesses.load(positions, self.order.add("load", kernel_line()))
                self._note_race(region, rival)
        launch = self._launch
        if launch.undefined and not launch.first_nan_load and (into != into).any():
            launch.first_nan_load = kernel_line()

    def store(self, pointers: np.ndarray, element: str, values: np.ndarray) -> None:
        self._polls = 0
        for region, lanes, indices in self._located("store", pointers, element):
            self._write("store", region, element, indices, values[lanes])

    def update(
        self,
        pointers: np.ndarray,
        element: str,
        into: np.ndarray,
        combine: Callable[[np.ndarray, np.ndarray], np.ndarray],  # old values, and their lanes
    ) -> None:
        """Make an atomic update through each pointer, and put the old values `into` an array."""
        is_changed = False
        for region, lanes, indices in self._located("atomic", pointers, element):
            waiting = np.arange(len(pointers))[lanes]
            while len(waiting):  # lanes with one address take turns
                distinct, first = np.unique(indices, return_index=True)
                into[waiting[first]] = old = region.read(element, distinct)
                new = combine(old, waiting[first])
                self._write("atomic", region, element, distinct, new)
                is_changed |= bool((new != old).any())
                waiting, indices = np.delete(waiting, first), np.delete(indices, first)
        if element not in TORCH_DTYPES:
            self._synchronise(pointers, is_changed)

    def partial_store(self) -> str:
        """Return a line that has stored into a tensor in which some entries are still NaN."""
        for (region, element), line in self._stored.items():
            values = region.read(element, np.arange(len(region.array(element))))
            if (values != values).any():
                return line
        return ""

    def _write(
        self, kind: str, region: Region, element: str, indices: np.ndarray, values: np.ndarray
    ) -> None:
        if self._launch.undefined and (region, element) not in self._stored:
            self._stored[region, element] = kernel_line()
        storage = region.storage._cdata
        if (kind == "atomic" or storage in self._loaded) and storage not in self.updates:
            self.updates[storage] = region.name, kernel_line()
        if not self.finds_races:
            region.write(element, indices, values)
            return
        before = region.array(element)[indices]
        region.write(element, indices, values)
        after = region.array(element)[indices]
        is_changed = (before != after) & ((before == before) | (after == after))
        accesses, positions = self._accesses_of(region, element, indices)
        number = self.order.add(kind, kernel_line())
        self._note_race(region, accesses.write(kind, positions, is_changed, number))

    def _synchronise(self, pointers: np.ndarray, is_changed: bool) -> None:
        """Let an access to one scalar order the programs, and end a wait that cannot end."""
        if len(pointers) != 1:
            return
        address = int(pointers[0])
        self._polls = self._polls + 1 if address == self._polled and not is_changed else 0
        self._polled = address
        if self._polls > _MOST_POLLS:
            raise Uninterpretable("a program waits for a later one, and they run one after another")
        if self.finds_races:
            self.order.synchronise(address)

    def start_program(self, program: tuple[int, ...]) -> None:
        self._launch.count_step(0)
        self._polls = 0
        self.order.start(program)

    def _located(
        self, kind: str, pointers: np.ndarray, element: str
    ) -> Iterator[tuple[Region, Lanes, np.ndarray]]:
        """Yield each region that the pointers lie in, with those lanes and their indices in it."""
        self._launch.count_step(len(pointers))
        if not len(pointers):
            return
        size, addresses = memory_dtype(element).itemsize, pointers.view(np.int64)
        lowest, highest = int(addresses.min()), int(addresses.max())
        region = self._regions.get(lowest >> _RANGE_BITS)
        if region and region.start <= lowest and highest + size <= region.end:
            yield region, slice(None), (addresses - region.start) // size
            return
        for number in np.unique(addresses >> _RANGE_BITS).tolist():
            is_its = addresses >> _RANGE_BITS == number
            region = self._regions.get(number)
            if region is None:
                self._note_stray(kind, int(addresses[is_its][0]))
                continue
            is_inside = (region.start <= addresses) & (addresses + size <= region.end)
            if len(outside := addresses[is_its & ~is_inside]):
                self._note_outside(kind, region, int(outside[0]), size)
            yield region, is_inside, (addresses[is_inside] - region.start) // size

    def _accesses_of(
        self, region: Region, element: str, indices: np.ndarray
    ) -> tuple[StorageAccesses, np.ndarray]:
        itemsize = region.array(element).itemsize
        key = region.storage._cdata, itemsize
        if key not in self._accesses:
            self._accesses[key] = StorageAccesses(self.order, region.storage.nbytes() // itemsize)
        return self._accesses[key], region.positions(indices, itemsize)

    def _note_outside(self, kind: str, region: Region, address: int, size: int) -> None:
        offset = (address - region.pointer) // size
        first, end = ((bound - region.pointer) // size for bound in (region.start, region.end))
        detail = f"Program {self.order.program} reaches offset {offset:,}, "
        if offset < first and first <= offset % 2**32 < end:
            detail += f"since {offset % 2**32:,} overflows 32 bits."
        elif offset < first:
            detail += f"and the tensor's first is {first:,}."
        else:
            detail += f"and the tensor's last is {end - 1:,}."
        name = f"`{region.name}`" if " " not in region.name else region.name
        self._note(kind, f"`{self._launch.kernel}` {_VERBS[kind]} outside {name}", detail)

    def _note_stray(self, kind: str, address: int) -> None:
        if 0 < address < 1 << _RANGE_BITS:
            raise Uninterpretable("it is not known which tensor a raw address belongs to")
        claim = f"`{self._launch.kernel}` {_VERBS[kind]} outside every tensor"
        self._note(kind, claim, f"Program {self.order.program} has a null or wild pointer.")

    def _note_race(self, region: Region, rival: Access | None) -> None:
        if rival:
            own = self.order.accesses[-1]
            claim = f"Two programs of `{self._launch.kernel}` race for an entry of `{region.name}`"
            detail = (
                f"Program {rival.program} {_VERBS[rival.kind]} it at {rival.line}, and program "
                f"{own.program} {_VERBS[own.kind]} it at {own.line}, in no defined order."
            )
            self._note("race", claim, detail)
            self.finds_races = False  # one is enough

    def _note(self, kind: str, claim: str, detail: str) -> None:
        if self._log:
            self._log.add_hazard(Hazard(kind, self._launch.kernel, kernel_line(), claim, detail))
