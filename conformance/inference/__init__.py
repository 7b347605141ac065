"""From one example call to a declaration."""
