import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from conformance import Domain, Extent, Floats, check


def normal(*shape, dtype=jnp.float32):
    return jax.random.normal(jax.random.key(0), shape, dtype)


def quick(fn, *args, **options):
    """Of a vector's length as it is given, since each other shape is compiled."""
    fixed = Domain(x=Floats(shape=(6,)))
    return check(fn, *args, **{"profile": "quick", "domain": fixed, **options})


def sine_with(forward=jnp.sin, slope=jnp.cos):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (forward(x), x), lambda x, g: (g * slope(x),))
    return sine


@pytest.mark.parametrize("reference", [None, jnp.sin, torch.sin])
def test_the_reference_may_be_jax_or_torch(reference):
    assert quick(sine_with(), normal(6), reference=reference).verdict == "pass"
    (finding,) = quick(sine_with(slope=jnp.sin), normal(6), reference=reference).findings
    assert (finding.check, finding.target, finding.declaration) == ("gradient", "x", "")


@pytest.mark.parametrize("is_on", [False, True])
def test_float64_is_used_and_x64_is_left_as_it_was(is_on):
    dtypes = set()
    with jax.enable_x64(is_on):
        outcome = quick(lambda x: dtypes.add(x.dtype.name) or jnp.sin(x), normal(6))
        assert jax.config.jax_enable_x64 == is_on
    assert outcome.verdict == "pass" and dtypes == {"float32", "float64"}


def test_each_shape_and_dtype_is_compiled_about_once():
    compiled, shapes, x = [], set(), normal(6)

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        quick(lambda x: shapes.add((x.shape, x.dtype)) or jnp.tanh(x) * x, x, domain=None)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 4 < len(shapes) <= len(compiled) <= len(shapes) + 2


def test_a_forward_rule_must_give_what_the_function_gives():
    (finding,) = quick(sine_with(forward=jnp.tanh), normal(6)).findings
    assert "in a plain call as under differentiation" in finding.message
    with pytest.raises(AssertionError, match="not the same"):
        exec(finding.reproducer, {})


def test_a_backward_that_raises_is_no_refusal():
    def slope(x):
        return jnp.cos(x) + jnp.zeros(6)

    outcome = quick(
        sine_with(slope=slope),
        normal(6),
        domain=Domain(x=Floats("n"), n=Extent(low=5, high=7)),
    )
    assert "The backward fails" in str(outcome)


def test_python_may_branch_on_values():
    def kernel(x):
        return jnp.sin(x) if x.sum() < jnp.inf else x

    assert quick(kernel, normal(6)).verdict == "pass"


def test_complex_gradients_follow_torchs_convention():
    x = normal(6, dtype=jnp.complex64)
    assert (
        quick(lambda x: x * x * 1j, x, reference=lambda x: torch.mul(x, x) * 1j).verdict == "pass"
    )


def test_second_derivatives():
    assert quick(sine_with(), normal(6), order=2).verdict == "pass"
    frozen = sine_with(slope=lambda x: jax.lax.stop_gradient(jnp.cos(x)))
    assert {each.check for each in quick(frozen, normal(6), order=2).findings} == {"second_order"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Affine:
    weight: jax.Array
    bias: jax.Array
    power: int = dataclasses.field(metadata={"static": True})


@pytest.mark.slow
def test_pytrees_in_and_out_and_a_random_key():
    def apply(layer, x, key, slope=jnp.cos):
        signs = jnp.sign(jax.random.normal(key, x.shape, jnp.float32))
        y = sine_with(slope=slope)(layer.weight) * x**layer.power * signs + layer.bias
        return Affine(y, y.sum(), 0), x.argmax()

    example = Affine(normal(6), normal(), 2), normal(6) + 1, jax.random.key(1)
    assert quick(apply, *example).verdict == "pass"
    (finding,) = quick(apply, *example, kwargs={"slope": jnp.sin}).findings
    assert finding.target == "layer.weight"
    with pytest.raises(AssertionError, match="layer.weight"):
        exec(finding.reproducer, {})


def test_only_a_stopped_gradient_among_stock_functions_may_be_deliberate():
    def stopped(x, activation=jax.nn.relu):
        return activation(x) * jax.lax.stop_gradient(x)

    assert quick(stopped, normal(6)).declaration.startswith("surrogate=")
    hidden = quick(stopped, normal(6), kwargs={"activation": sine_with(slope=jnp.sin)})
    assert hidden.verdict == "fail" and not hidden.declaration


def test_jax_is_imported_only_by_its_users():
    code = "import sys, conformance.api; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_noise_that_x64_would_change_is_no_alarm():
    def noisy(x, key, slope=jnp.cos):
        return sine_with(slope=slope)(x) * (1 + jax.random.normal(key, x.shape) / 100)

    assert quick(noisy, normal(6), jax.random.PRNGKey(1)).verdict == "pass"
    assert quick(noisy, normal(6), jax.random.key(1), kwargs={"slope": jnp.sin}).verdict == "fail"


def test_a_wrong_rule_from_defjvps_is_offered_nothing():
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda t, y, x: 2 * t * jnp.cos(x))
    outcome = quick(lambda x: sine(x), normal(6))
    assert outcome.verdict == "fail" and not outcome.declaration


def test_a_finding_points_at_the_rule_behind_a_wrapper():
    sine = sine_with(slope=jnp.sin)
    assert " at test_jax.py:" in quick(lambda x: sine(x), normal(6)).findings[0].code


def test_a_returned_key_an_unhashable_option_and_a_numpy_reference():
    options, traces = dataclasses.make_dataclass("Options", ["axes"], frozen=True)([0]), []

    def kernel(x, key, _):
        traces.append(x.dtype)
        return 2 * x, jax.random.split(key)[0]

    split = quick(kernel, normal(6), jax.random.key(0), options)
    assert split.verdict == "pass", str(split)
    assert len(traces) < 20  # a copy of the option is not compiled anew
    assert quick(sine_with(), normal(6), reference=np.sin).verdict == "pass"
