"""`gradcheck` and `gradgradcheck` with torch's signatures, on the numerical oracle."""

from conformance.dropin.calls import gradcheck, gradgradcheck

__all__ = ["gradcheck", "gradgradcheck"]
