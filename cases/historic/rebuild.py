"""Putting an old formula into a right operator."""

from dataclasses import replace

from reference_impls import CATALOGUE

RIGHT = {operator.name: operator for operator in CATALOGUE}


def faulty(name, implementation):
    """The catalogue's operator, with its own domain and oracles, and this implementation."""
    right = RIGHT[name]
    contract = right.contract
    if contract.in_place is right.implementation:
        contract = replace(contract, in_place=implementation)
    return replace(right, implementation=implementation, contract=contract)
