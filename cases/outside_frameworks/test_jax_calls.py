"""One natural example each, and no configuration."""

import math

import jax
import pytest
from jax.scipy import special

import conformance
from cases.outside_frameworks.jax_calls import CALLS

# The checks that fail, and for each a value in plain JAX with what it should be.
FAULTS = {
    "log_ndtr": {"precision": (lambda: jax.grad(special.log_ndtr)(-5000.0), 5000)},
    "erfcx": {"precision": (lambda: special.erfcx(9.25), math.exp(9.25**2) * math.erfc(9.25))},
    "poch": {
        "forward": (lambda: special.poch(30.0, 10.0), math.prod(range(30, 40))),
        "gradient": (lambda: jax.grad(special.poch)(0.0, 0.5), math.gamma(0.5)),
    },
    # Below 1 it is NaN, and has a value only while it is differentiated.
    "zeta": {"replicas": (lambda: special.zeta(0.25, 0.5), jax.vjp(special.zeta, 0.25, 0.5)[0])},
}


@pytest.mark.parametrize("name", CALLS)
def test_the_verdict_is_right(name):
    outcome = conformance.check(*CALLS[name]())
    assert {each.check for each in outcome.findings} == set(FAULTS.get(name, ())), str(outcome)
    assert outcome.verdict == ("fail" if name in FAULTS else "pass")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_shows_without_the_checker(name):
    for compute, right in FAULTS[name].values():
        assert math.isfinite(right) and not math.isclose(compute(), right, rel_tol=0.1)
