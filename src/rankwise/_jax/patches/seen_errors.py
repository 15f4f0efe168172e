"""Tells rankwise when an error reaches the program, which no public hook does.

Without it, an error spreads to all later calls of the thread until `rw.flush()` raises it.
"""

from collections.abc import Callable
from typing import Any

import jax

from rankwise._jax.patch import Patch

listeners: list[Callable[[str], None]] = []


def _install() -> None:
    plain = jax.errors.JaxRuntimeError.__init__

    def initialise(self: BaseException, *args: Any, **kwargs: Any) -> None:
        plain(self, *args, **kwargs)
        for listener in listeners:
            listener(str(self))

    jax.errors.JaxRuntimeError.__init__ = initialise


def _needed() -> bool:
    heard: list[str] = []
    listeners.append(heard.append)
    jax.errors.JaxRuntimeError("probe")
    listeners.pop()
    return not heard


PATCH = Patch("a program can catch a call's error and go on without rw.flush()", _install, _needed)
