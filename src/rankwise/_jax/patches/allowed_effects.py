"""Lets calls into `checkpoint` and custom derivatives, which take only effects on private lists."""

from collections.abc import Iterable
from typing import Any

from jax.extend.core import Effect

from rankwise._jax.effects import ORDER, Order, Uses
from rankwise._jax.patch import Patch, Refusal, private

_in_checkpoint: Any = None


def allowed_in_checkpoint(found: Iterable[Effect]) -> bool:
    """Whether `jax.checkpoint` is known to differentiate a function with these effects."""
    return all(_in_checkpoint is not None and _in_checkpoint.contains(effect) for effect in found)


def _install() -> None:
    global _in_checkpoint
    in_rules = private("effects.custom_derivatives_allowed_effects")
    _in_checkpoint = private("effects.remat_allowed_effects")
    for allowed in (in_rules, _in_checkpoint):
        allowed.add_type(Order)
        allowed.add_type(Uses)


def _guard(patch: Patch) -> None:
    """JAX itself refuses the construct, and shows the effect."""
    Order.remark = f" ({patch.complaint()})"


PATCH = Patch(
    "calls work under checkpoint, custom_jvp and custom_vjp",
    _install,
    needed=lambda: not allowed_in_checkpoint([ORDER]),
    refusal=Refusal(
        "a call under checkpoint or a custom derivative", _guard, "move the call out of it"
    ),
)
