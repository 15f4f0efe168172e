"""Collectives in which ranks have different numbers of rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankwise import _comm
from rankwise._comm import CommLike, Group
from rankwise._core import sites
from rankwise._core.native import Kind
from rankwise._jax import tracing
from rankwise._ops import trees
from rankwise._ops.collectives import check_root, check_rows, run, scatter_rows
from rankwise._primitives import collectives
from rankwise._primitives.call import Call, Origin


def _static_counts(counts: Any, group: Group) -> tuple[int, ...]:
    if isinstance(counts, jax.Array) and not isinstance(counts, tracing.Tracer):
        counts = np.asarray(counts)
    if (
        not hasattr(counts, "__len__")
        or getattr(counts, "ndim", 1) != 1
        or len(counts) != group.size
    ):
        raise ValueError(
            f"rankwise: counts={counts!r} does not have one entry for each rank. Pass "
            f"{group.size} ints."
        )
    found = tuple(trees.static_int("counts", count) for count in counts)
    if min(found) < 0:
        raise ValueError(f"rankwise: counts={found} has a negative entry. Pass numbers of rows.")
    return found


def _shown(counts: tuple[int, ...]) -> str:
    return f"counts=[{', '.join(map(str, counts[:8]))}{', ...' * (len(counts) > 8)}]"


def _join(kind: Kind, name: str, x: Any, counts: Any, group: Group, root: int = 0) -> Any:
    (leaves, tree), counts = trees.flatten(x), _static_counts(counts, group)
    rows = counts[group.rank]
    check_rows(leaves, rows, f"{_shown(counts)} gives rank {group.rank}")
    name, types = name.format(_shown(counts)), trees.types_of(leaves, ragged=True)
    return tree.unflatten(
        run(kind, name, group, leaves, types, rows=rows, counts=counts, root=root)
    )


def allgatherv(x: Any, counts: Any, *, comm: CommLike = None) -> Any:
    """All ranks' rows, joined along axis 0. Rank `r` has `counts[r]` of them."""
    return _join(Kind.ALLGATHER, "allgatherv({})", x, counts, _comm.resolve(comm))


def gatherv(x: Any, counts: Any, root: int = 0, *, comm: CommLike = None) -> Any:
    """All ranks' rows on the root, and no rows elsewhere. Rank `r` has `counts[r]` of them."""
    group = _comm.resolve(comm)
    root = check_root(root, group)
    return _join(Kind.GATHER, f"gatherv({{}}, root={root})", x, counts, group, root)


def scatterv(x: Any, counts: Any, root: int = 0, *, comm: CommLike = None) -> Any:
    """This rank's `counts[rank]` rows of the root's `x`. Elsewhere the rows of `x` are not read."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    root, counts = check_root(root, group), _static_counts(counts, group)
    name = f"scatterv({_shown(counts)}, root={root})"
    return tree.unflatten(scatter_rows(name, group, leaves, root, sum(counts), counts))


def alltoallv(
    x: Any, counts: Any, *, capacity: int, comm: CommLike = None
) -> tuple[Any, jax.Array]:
    """Sends `counts[r]` rows to rank `r`, and returns `(y, received)`.

    The rows of `x` are grouped by destination, and any left over are padding. `y` has `capacity`
    rows: those received, grouped by source, then zeros. `counts` may be traced.
    """
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    capacity = trees.static_int("capacity", capacity)
    if capacity < 0:
        raise ValueError(
            f"rankwise: capacity={capacity} is negative. Pass the most rows that can arrive."
        )
    counts = jnp.asarray(counts)
    if counts.shape != (group.size,) or not jnp.issubdtype(counts.dtype, jnp.integer):
        raise ValueError(
            f"rankwise: counts has shape {counts.shape} and dtype {counts.dtype}. Pass one integer "
            f"for each of the {group.size} ranks."
        )
    counts = trees.as_int32(counts)
    check_rows(leaves)
    rows = leaves[0].shape[0] if leaves else 0
    check_rows(leaves, rows, "its first leaf has")

    types = trees.types_of(leaves, ragged=True)
    call = Call(Kind.ALLTOALLV, group.rank, group.size, "alltoallv()", types, local=(capacity,))
    origin, received = Origin(group.slot, sites.here()), []

    def exchange(array: jax.Array) -> jax.Array:
        y, arrived = collectives.alltoallv(call, origin, array, counts)
        received.append(arrived)
        return y

    results = trees.fused(
        exchange, leaves, rows=rows, result_shape=lambda shape: (capacity, *shape[1:])
    )
    if not leaves:
        received = run(Kind.ALLTOALL, call.name, group, [counts], types)
    return tree.unflatten(results), received[0]
