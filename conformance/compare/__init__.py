"""Comparing two training commands that should compute the same step.

`processes` runs each command, in which `startup` has `tracer` write a `Trace`. Then `differences`
measures one trace against the other, and `blame` says where they part. Only `tracer` needs torch.
"""
