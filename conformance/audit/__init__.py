"""Recording the kernels that a training step calls, and judging each on its own calls.

Other packages use only `recording`, which runs an audit, and `combining`, which needs no torch.
"""
