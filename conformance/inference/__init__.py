"""Inference turns one example call into an `Operator`. It begins in `declare.py`."""
