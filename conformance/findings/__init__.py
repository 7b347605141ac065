"""Turning a confirmed failure into the finding that a user reads."""
