"""Chooses a rank's GPU as the CUDA backend is made, so that settings made after the import win.

JAX's public settings can only be written at once, which is what happens without this patch.
"""

import os
from collections.abc import Callable
from typing import Any

import jax

from rankwise._jax.patch import Patch, private

_Options = dict[str, Any]
_amendments: list[Callable[[_Options], None]] = []
_has_started: Callable[[], bool] | None = None


def has_started() -> bool:
    """Whether JAX is known to have made its backends."""
    return _has_started is not None and _has_started()


def before_start(amend: Callable[[_Options], None]) -> None:
    """Has `amend` fill in the options from JAX's configuration, with which the backend is made."""
    if _has_started is not None:
        return _amendments.append(amend)
    options: _Options = {}
    amend(options)
    if "visible_devices" in options:
        jax.config.update(
            "jax_cuda_visible_devices", ",".join(map(str, options["visible_devices"]))
        )
    if "preallocate" in options:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(options["preallocate"]).lower()


def _install() -> None:
    global _has_started
    bridge, plain = private("xla_bridge"), private("xla_bridge._options_from_jax_configs")
    _has_started = private("xla_bridge.backends_are_initialized")

    def options_for(plugin_name: str) -> _Options:
        options = plain(plugin_name)
        for amend in _amendments if plugin_name == "cuda" else ():
            amend(options)
        return options

    bridge._options_from_jax_configs = options_for


PATCH = Patch(
    "GPU settings made after the import still count", _install, lambda: _has_started is None
)
