"""Keeps `jax_check_tracer_leaks` from taking a call in a derivative for a leak.

Partial evaluation holds on to each equation with a kept effect, and never lets go. JAX's own
`debug.print` sets off the same false alarm.
"""

import inspect
from typing import Any

import jax

from rankwise._jax.effects import ORDER
from rankwise._jax.patch import Patch, private

_installed = False


def _install() -> None:
    global _installed
    module = private("interpreters.partial_eval")
    plain = private("interpreters.partial_eval.tracers_to_jaxpr")
    assert list(inspect.signature(plain).parameters)[2] == "effect_handles"

    def tracers_to_jaxpr(inputs: Any, outputs: Any, handles: Any, *args: Any, **kw: Any) -> Any:
        result = plain(inputs, outputs, handles, *args, **kw)
        if ORDER in result[0].effects and jax.config.values["jax_check_tracer_leaks"]:
            handles.clear()
        return result

    module.tracers_to_jaxpr, _installed = tracers_to_jaxpr, True


# A probe would need the leak checker, whose garbage collections would slow every import.
PATCH = Patch(
    "the leak checker raises no false alarm over a call", _install, lambda: not _installed
)
