"""Skips JAX's `device_put` of a token that is in place: most of the cost of a small `jax.jit`."""

import inspect
from typing import Any

from rankwise._jax.effects import ORDER
from rankwise._jax.patch import Patch, private
from rankwise._jax.patches import shared_token

_installed = False


def _install() -> None:
    global _installed
    token_set = private("dispatch.RuntimeTokenSet")
    plain = private("dispatch.RuntimeTokenSet.get_token_input")
    assert len(inspect.signature(plain).parameters) == 3
    assert shared_token.is_available(), "it needs the shared token"

    def token_input(self: Any, effect: Any, devices: Any) -> Any:
        token = self.current_tokens.get(effect) if effect is ORDER and len(devices) == 1 else None
        if token is not None and token._buf.sharding.device_set == {devices[0]}:
            return token
        return plain(self, effect, devices)

    token_set.get_token_input, _installed = token_input, True


PATCH = Patch(
    "a small jax.jit that communicates dispatches faster", _install, lambda: not _installed
)
