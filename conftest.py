import os

# The tensors are tiny, and the workers already use every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
