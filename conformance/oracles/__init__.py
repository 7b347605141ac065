"""What the answer should be, and how far rounding may move it."""
