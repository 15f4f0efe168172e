"""Lets `checkpoint` save a complex value, as it has to for the result of a call in an FFT.

JAX rounds each saved value with `reduce_precision`, which refuses complex numbers. They have no
excess precision to lose, since no complex type is narrower than two float32s.
"""

from typing import Any

import jax
import jax.numpy as jnp

from rankwise._jax import probe
from rankwise._jax.patch import Patch, private


def _needed() -> bool:
    def f(x: jax.Array) -> jax.Array:
        z = jax.lax.complex(x, x)
        return jax.lax.real(jax.lax.mul(z, z))

    saving = jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable)
    try:
        probe.trace(jax.grad(saving))
    except TypeError:
        return True
    return False


def _install() -> None:
    module, plain = private("ad_checkpoint"), private("ad_checkpoint._insert_reduce_precision")

    def round_real_residuals(jaxpr: Any, count: int) -> Any:
        outputs = list(jaxpr.outvars)
        residuals = outputs[len(outputs) - count :]
        real = [var for var in residuals if not _is_complex(var.aval)]
        if len(real) == count:
            return plain(jaxpr, count)
        rounded = plain(jaxpr.replace(outvars=real), len(real))
        return rounded.replace(outvars=outputs, debug_info=jaxpr.debug_info)

    module._insert_reduce_precision = round_real_residuals


def _is_complex(aval: object) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(
        aval.dtype, jnp.complexfloating
    )


PATCH = Patch("checkpoint can save the complex result of a call", _install, _needed)
