"""From a failure to the finding that a user reads: its smallest case, trigger and pattern."""
