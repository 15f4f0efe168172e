"""The interface of mpi4jax, served by rankwise.

This is a single module, so that it overwrites no file of a real mpi4jax, and it yields to one.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def real_mpi4jax() -> ModuleSpec | None:
    """The first real mpi4jax on `sys.path`. It is a package, where ours is a module."""
    specs = (PathFinder.find_spec("mpi4jax", [entry]) for entry in sys.path)
    return next((s for s in specs if s and s.origin and s.submodule_search_locations), None)


def _load() -> None:
    this = sys.modules[__name__]
    # `rankwise run --mpi4jax` imports this file with a mark.
    chosen = this.__spec__ is not None and this.__spec__.loader_state == "chosen"
    if not chosen and (real := real_mpi4jax()) and real.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(real)
        real.loader.exec_module(sys.modules[__name__])
        return
    # These come before rankwise is imported, which reads its settings.
    for theirs, ours in {"DEBUG": "LOG", "USE_CUDA_MPI": "CUDA_MPI"}.items():
        if value := os.environ.get(f"MPI4JAX_{theirs}"):
            on = value.lower() in ("1", "true", "on")
            os.environ.setdefault(f"RANKWISE_{ours}", str(int(on)))
    vars(this)["_SERVED_BY_RANKWISE"] = True  # So that rankwise does not wait for other ranks.
    from rankwise._mpi4jax import install

    install(this)


if __name__ == "mpi4jax":
    _load()
