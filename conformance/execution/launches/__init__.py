"""Triton's launches: watching them on any device, and interpreting those on CPU tensors.

Only `interpreter` and what it uses need Triton, and they are imported at the first launch.
"""
