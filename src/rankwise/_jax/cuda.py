"""JAX's CUDA backend, before it exists."""

import importlib.util
import pkgutil

import jax

from rankwise._jax.patches.cuda_options import before_start, has_started

__all__ = ["before_start", "chosen_devices", "has_started", "is_wanted"]


def is_wanted() -> bool:
    """Whether JAX has its CUDA plugin and may use it. This starts no backend."""
    platforms = set((jax.config.values["jax_platforms"] or "cuda").split(","))
    plugins = importlib.util.find_spec("jax_plugins")
    if plugins is None or not platforms & {"cuda", "gpu"}:
        return False
    modules = pkgutil.iter_modules(plugins.submodule_search_locations or [])
    return any(module.name.startswith("xla_cuda") for module in modules)


def chosen_devices() -> list[int] | None:
    """The user's choice through `jax_cuda_visible_devices`."""
    text = jax.config.values["jax_cuda_visible_devices"]
    return None if text == "all" else [int(number) for number in text.split(",")]
