"""Comparing two training commands that should compute the same step.

`commands` has `processes` run each command, in which `startup` has `tracer` write a `Trace`.
Then `gaps` measures one trace against the other, and `divergence` finds the first difference.
"""
