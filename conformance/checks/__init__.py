"""From an observation to defects."""
