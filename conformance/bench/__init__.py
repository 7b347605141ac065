"""Timing kernels beside stock torch, over growing sizes."""
