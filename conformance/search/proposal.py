"""How the plan asks for a case, and learns how it went."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

from conformance.checks.evaluation import Evaluation
from conformance.generator.recipe import Choices


class Proposal(NamedTuple):
    choices: Choices  # on top of the plain case's
    limit: float | None = None  # in elements, instead of the profile's
    is_of_example_size: bool = False  # the extents are the example's, not the plain case's


Returned = TypeVar("Returned")
# Each proposal is answered by its evaluation, or by None if it is no new case within the limits.
Stream = Generator[Proposal, Evaluation | None, Returned]
