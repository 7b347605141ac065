"""Tensor subclasses that refuse torch's functions, and keep their values in another tensor."""

import torch

from conformance.boundary import Raised, Stage, users_code


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Such a parameter stays where it is. The tensor inside is found when the call touches it."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return False
    try:
        with users_code(Stage.DECLARATION):
            tensor.is_complex()
    except Raised:
        return True
    return False
