"""A function that runs on several ranks, as one function of whole tensors."""
