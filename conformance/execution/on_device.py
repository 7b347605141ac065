"""What must be in place while generated inputs reach a device."""

from collections.abc import Iterator
from contextlib import contextmanager

from conformance.devices import watching
from conformance.execution.assertions import assertions_on_cpu
from conformance.execution.float64 import float64_on_cpu


@contextmanager
def on_device(device: str) -> Iterator[None]:
    with watching(device), assertions_on_cpu(device), float64_on_cpu(device):
        yield
