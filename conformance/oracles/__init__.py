"""Oracles say what an answer should be, and how far rounding may move it.

Start with `problem.py`, which joins an oracle to its allowance. `comparison.py` compares a tensor
with the oracle's, and `consistency.py` judges a gradient that has no reference.
"""
