"""Has JAX thread a token through all calls. It has no public way to declare an ordered effect."""

from typing import Any

from jax.interpreters import mlir

from rankwise._jax import guards
from rankwise._jax.effects import ORDER, Order, Uses
from rankwise._jax.patch import Patch, Refusal, private

_ordered: list[Any] = []


def _install() -> None:
    from jax.experimental.hijax import control_flow_allowed_effects

    for allowed in (mlir.lowerable_effects, control_flow_allowed_effects):
        allowed.add_type(Order)
        allowed.add_type(Uses)
    _ordered[:] = private("effects.ordered_effects"), private("effects.shardable_ordered_effects")
    for effects in _ordered:
        effects.add_type(Order)


PATCH = Patch(
    "calls run in program order",
    _install,
    needed=lambda: not any(effects.contains(ORDER) for effects in _ordered),
    refusal=Refusal("every call that communicates", guards.refuse_calls),
)
