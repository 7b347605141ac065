"""Kernels outside autograd, each made into a torch function that the one judge can check."""
