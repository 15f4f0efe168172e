"""Checks that the receiver of a pytree takes no leaf for constant that has a tangent at its sender.

Each end knows only its own constant leaves. So the derivative of a message with several leaves ends
in a mask: forwards, it marks the leaves that have a tangent at the sender, and backwards those that
have none at the receiver. Zeros, as from no peer, pass either check.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rankwise._core import native
from rankwise._core.native import Kind
from rankwise._primitives.call import Call, Origin, Type
from rankwise._primitives.lowering import call_core


def _has_mask(call: Call, types: Sequence[Type]) -> bool:
    return bool(call.role) and len(types) > 1


def _marks(call: Call, constant: Sequence[bool], count: int) -> np.ndarray:
    """What this rank would send."""
    return np.array(constant or [False] * count) == bool(call.flags & native.REVERSE)


def on_wire(call: Call, types: tuple[Type, ...]) -> tuple[Type, ...]:
    """The types in the message."""
    return (*types, (types[0][0], (len(types),))) if _has_mask(call, types) else types


def append(call: Call, leaves: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The leaves to send, with their mask."""
    if not _has_mask(call, call.types[: len(leaves)]):
        return leaves
    marks = _marks(call, call.constant, len(leaves)).astype(leaves[0].dtype)
    return [*leaves, jnp.broadcast_to(marks, (*call.batch, len(leaves)))]


def remove(
    call: Call,
    origin: Origin | jax.Array,
    arrived: Sequence[jax.Array],
    types: Sequence[Type],
    constant: Sequence[bool],
) -> Sequence[jax.Array]:
    """The leaves that have arrived, once the peer's mask has passed."""
    if not _has_mask(call, types):
        return arrived
    forbidden = ~_marks(call, constant, len(types))
    if forbidden.any():
        lost = ((arrived[-1] != 0) & np.broadcast_to(forbidden, arrived[-1].shape)).any()
        nothing = jnp.zeros(0, np.uint8)
        check = call._replace(kind=Kind.CHECK_TANGENTS, flags=call.flags | native.UNLOGGED)
        call_core(check, origin, nothing, (np.uint8, (0,)), control=lost.astype(np.int32))
    return arrived[:-1]
