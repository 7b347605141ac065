"""Recording the kernels that a training step calls, and judging each on its own calls."""
