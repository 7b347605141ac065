"""From a confirmed failure to the finding that a user reads."""
