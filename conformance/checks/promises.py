"""What an operator's contract changes in the checks. It is decided here, once for each trial."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.boundary import Stage, users_code
from conformance.declaration.operator import Operator
from conformance.execution.observation import place_inputs
from conformance.generator.case import Case

Promise = bool | None | Callable[..., Any]  # a field of a contract: its value, or a predicate


@dataclass(frozen=True)
class Promises:
    """The defaults describe a kernel with no contract, whose habits are learnt by calibration."""

    full_precision: bool = False  # no output is narrower than the inputs by design
    # The oracle also rules at jumps, where it is not finite, and where it gives no gradient.
    complete_oracle: bool = False
    # Gradients are returned, never written to `.grad`, and only those that were asked for.
    plain_gradients: bool = False
    true_derivative: bool = False  # the gradient is the derivative of the kernel's own forward
    stated_order: bool = False  # a missing second derivative is meant, and needs no note
    # It takes float64, and its closed form draws the same random numbers as it does.
    needs_no_calibration: bool = False
    works_in_place: bool = False  # it overwrites its first tensor, and returns it
    refuses: Promise = False
    differentiable: Promise = True

    @classmethod
    def of(cls, operator: Operator) -> "Promises":
        contract = operator.contract
        if contract is None:
            return cls()
        return cls(
            full_precision=True,
            complete_oracle=True,
            plain_gradients=True,
            true_derivative=True,
            stated_order=True,
            needs_no_calibration=operator.analytic is not None,
            works_in_place=contract.in_place is operator.implementation,
            refuses=contract.refuses,
            differentiable=contract.differentiable,
        )


def holds(promise: Promise, case: Case) -> bool | None:
    """Return a promise's value in a case. A predicate sees the tensors as the kernel gets them."""
    if not callable(promise):
        return promise
    arguments = case.call.arguments(place_inputs(case))
    with users_code(Stage.DECLARATION):
        value = promise(**arguments)
        return None if value is None else bool(value)
