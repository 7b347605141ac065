"""Compiling the backend, once for each torch."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("backend.cpp")


def load_backend():
    key = hashlib.sha1(SOURCE.read_bytes() + f"{torch.__file__}{torch.__version__}".encode())
    built = SOURCE.with_name("__pycache__") / f"backend-{key.hexdigest()[:12]}.so"
    if not built.exists():
        _compile(built)
    return ctypes.CDLL(str(built))


def _compile(built):
    from torch.utils.cpp_extension import include_paths, library_paths

    built.parent.mkdir(exist_ok=True)
    draft = built.with_suffix(f".{os.getpid()}")  # another process may be building it too
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-w", SOURCE, "-o", draft]
    command += [f"-I{each}" for each in include_paths()] + [f"-L{e}" for e in library_paths()]
    subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
    draft.replace(built)
