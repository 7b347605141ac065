"""The search of one trial, from its first call to its result."""
