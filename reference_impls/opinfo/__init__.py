"""Torch's own differentiable operators, declared from the samples of its OpInfo tests."""

from pathlib import Path

from reference_impls.opinfo.database import ENTRIES
from reference_impls.opinfo.declare import declare

CATALOGUE = [declare(entry) for entry in ENTRIES.values()]
KNOWN_FAILURES = Path(__file__).with_name("known.toml")
