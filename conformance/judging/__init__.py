"""What the checks work with: the calibrated context, one evaluated case, and their results."""
