"""Keeps a call in a backward pass even if its result is unused, or ranks would drop different ones.

JAX keeps only the effects that are on a private list.
"""

import jax

from rankwise._jax import probe
from rankwise._jax.effects import Order, Uses
from rankwise._jax.patch import Patch, Refusal, private


def _needed() -> bool:
    def sends(x: jax.Array) -> jax.Array:
        probe.send(x)
        return x

    return probe.count_calls(probe.trace(jax.grad(sends))) < 2


def _install() -> None:
    kept = private("effects.partial_eval_kept_effects")
    kept.add_type(Order)
    kept.add_type(Uses)


def check_derivative() -> None:
    """Comes before every derivative of a call."""
    if PATCH.cause:
        PATCH.refuse()


PATCH = Patch(
    "a derivative keeps a call whose result is unused",
    _install,
    _needed,
    Refusal("the derivative of a call", lambda _: None, "wrap its operand in lax.stop_gradient"),
)
