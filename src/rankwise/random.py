"""PRNG keys that the ranks share, and keys of their own."""

import secrets

import jax
import numpy as np
from jax.typing import ArrayLike

from rankwise import _comm, _runtime
from rankwise._comm import CommLike
from rankwise._jax import tracing
from rankwise._ops import trees
from rankwise._ops.collectives import bcast

__all__ = ["key", "split"]

_runtime.start()


def key(seed: ArrayLike | None = None, *, root: int = 0, comm: CommLike = None) -> jax.Array:
    """Makes a PRNG key that is the same on all ranks. Collective.

    Args:
        seed: An int, a key, or `None` for fresh entropy, which is refused inside `jit`.
        root: The rank whose seed is used.
        comm: A `rw.Comm` or an mpi4py intracommunicator. The default is `rw.world()`.

    Returns:
        The root's key. It is a typed key, unless `seed` is a raw one.

    Example, on two ranks:
        >>> draws = rw.allgather(jax.random.normal(rw.random.key()))
        >>> print(draws[0] == draws[1])
        True
    """
    if seed is None:
        if not tracing.is_eager():
            raise ValueError(
                "rankwise: seed=None draws fresh entropy, which a traced function would keep for "
                "all its calls. Make the key outside and pass it in, or give a seed."
            )
        blank = jax.random.key_data(jax.random.key(0))
        entropy = np.frombuffer(secrets.token_bytes(blank.nbytes), blank.dtype)
        seed = jax.random.wrap_key_data(jax.numpy.asarray(entropy).reshape(blank.shape))
    elif not _is_typed_or_raw_key(seed):
        if np.ndim(seed) != 0 or not hasattr(seed, "__index__"):
            raise TypeError(f"rankwise: seed={seed!r} is not valid. Pass an int, a key or None.")
        seed = jax.random.key(seed)
    return bcast(seed, root, comm=comm)


def split(key: jax.Array, *, root: int = 0, comm: CommLike = None) -> jax.Array:
    """Derives an independent PRNG key for each rank. Collective.

    Args:
        key: A typed or raw PRNG key.
        root: The rank whose key is split.
        comm: A `rw.Comm` or an mpi4py intracommunicator. The default is `rw.world()`.

    Returns:
        `jax.random.split(the root's key, size)[rank]`.

    Example, on two ranks:
        >>> draws = rw.allgather(jax.random.normal(rw.random.split(rw.random.key(0))))
        >>> print(draws[0] == draws[1])
        False
    """
    if not _is_typed_or_raw_key(key):
        raise TypeError(f"rankwise: key={key!r} is no PRNG key. Make one with rw.random.key(seed).")
    group = _comm.resolve(comm)
    return jax.random.split(bcast(key, root, comm=group), group.size)[group.rank]


def _is_typed_or_raw_key(value: object) -> bool:
    if not isinstance(value, jax.Array | np.ndarray):
        return False
    return trees.is_key(value.dtype) or (value.dtype == np.uint32 and value.ndim > 0)
