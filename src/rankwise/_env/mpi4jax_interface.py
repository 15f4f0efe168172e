"""Which of its two interfaces `import mpi4jax` gets."""

import importlib.util

from rankwise._env import settings

# The releases whose signatures and results the interfaces have.
VERSIONS = {"token": "0.7.2", "notoken": "0.9.1"}
DEFAULT = "token"


def selected() -> str | None:
    """By the setting, or else by the distribution in `packages/mpi4jax`. `None` if by neither."""
    by_distribution = "notoken" if importlib.util.find_spec("_rankwise_mpi4jax_notoken") else None
    return settings.choice("RANKWISE_MPI4JAX", tuple(VERSIONS), by_distribution)
