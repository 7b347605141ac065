"""Callables from released packages, called as their users would call them.

They were chosen before the checker had run on any of them. Some gradients are surrogates, which
differ from the derivative on purpose. As in training, an example tensor requires grad if it is an
activation or a parameter, and not if it is data such as a target.
"""

from cases.outside import (
    activations,
    attention,
    geometry,
    linear_algebra,
    losses,
    quantisers,
    scans,
    signals,
    spiking,
)

SUBJECTS = (
    activations,
    attention,
    geometry,
    linear_algebra,
    losses,
    quantisers,
    scans,
    signals,
    spiking,
)
CALLS = [call for subject in SUBJECTS for call in subject.CALLS]
