"""`gradcheck` and `gradgradcheck` with torch's signatures, on the numerical oracle."""

from conformance.dropin.torch_api import gradcheck, gradgradcheck

__all__ = ["gradcheck", "gradgradcheck"]
