"""`on_ranks` makes a function that runs on several ranks into one function of whole tensors.

The driver (`whole.py`) sends requests through a transport, which is either a pool of our own
processes (`pool.py`) or the group that `torchrun` started (`given_group.py`). `rank.py` answers.
"""
