"""Functions of `jax.nn` and `jax.scipy` that have a custom rule, each with one natural example."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special


def normal(seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=(4, 6)), jnp.float32)


def between(low, high, seed=0):
    return jnp.asarray(np.random.default_rng(seed).uniform(low, high, (4, 6)), jnp.float32)


CALLS = {
    "relu": lambda: (jax.nn.relu, normal()),
    "relu6": lambda: (jax.nn.relu6, 4 * normal()),
    "hard_sigmoid": lambda: (jax.nn.hard_sigmoid, 2 * normal()),
    "softplus": lambda: (jax.nn.softplus, normal()),
    "log_sigmoid": lambda: (jax.nn.log_sigmoid, normal()),
    "mish": lambda: (jax.nn.mish, normal()),
    "log1mexp": lambda: (jax.nn.log1mexp, between(0.1, 3)),
    "logit": lambda: (special.logit, between(0.05, 0.95)),
    "xlogy": lambda: (special.xlogy, between(0.1, 3), between(0.1, 3, 1)),
    "xlog1py": lambda: (special.xlog1py, normal(), between(0.1, 3, 1)),
    "entr": lambda: (special.entr, between(0.05, 0.95)),
    "log_ndtr": lambda: (special.log_ndtr, normal()),
    "erfcx": lambda: (special.erfcx, normal()),
    "dawsn": lambda: (special.dawsn, normal()),
    "fresnel": lambda: (special.fresnel, normal()),
    "sici": lambda: (special.sici, between(0.1, 3)),
    "expi": lambda: (special.expi, between(0.1, 3)),
    "poch": lambda: (special.poch, between(0.5, 3), between(0.5, 3, 1)),
    "zeta": lambda: (special.zeta, between(2, 4), between(0.5, 3, 1)),
    "owens_t": lambda: (special.owens_t, normal(), normal(1)),
}
