"""Gives a thread a queue of its own in XLA's CPU client, which has no public way to ask for one.

All programs but tiny ones go through that queue, and a call that waits holds it up.
"""

import itertools
from collections.abc import Callable

from rankwise._jax.patch import Patch, private

_numbers = itertools.count(1 << 20)
_accessors: list[Callable[..., int]] = []


def use_own_queue() -> None:
    """For the calling thread, unless it has one."""
    if _accessors and not _accessors[0]():
        _accessors[1](next(_numbers))


def _install() -> None:
    _accessors[:] = (
        private("lib._jax.get_execution_stream_id"),
        private("lib._jax.set_execution_stream_id"),
    )


PATCH = Patch(
    "a call that waits does not hold up other threads", _install, needed=lambda: not _accessors
)
