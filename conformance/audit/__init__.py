"""Recording the kernels that a training step calls, and judging each on its own calls.

A `StepRecorder` records, and an `Examination` judges. Only `combining` needs no torch.
"""
