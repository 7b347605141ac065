"""Triton's launches: watching them on any device, and interpreting those on CPU tensors.

`launch_log`, `hooks` and `emulation` work without Triton. The rest is imported at the first launch.
"""
