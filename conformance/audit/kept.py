"""Leaving the objects of a recorded call, such as a cache of keys and values, as they are."""

from typing import Any

from conformance.execution.isolation import SavedState, objects_within


def objects_kept(arguments: Any) -> SavedState:
    return SavedState(objects_within(arguments))
