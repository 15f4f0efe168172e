"""Filling the halo of a block from its neighbours on a grid."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rankwise import _comm
from rankwise._comm import CommLike
from rankwise._core import native
from rankwise._core.native import Kind
from rankwise._ops import trees
from rankwise._ops.collectives import run
from rankwise._ops.grid import Grid, per_axis


def halo_exchange(
    u: Any, grid: Grid, width: int | Sequence[int] = 1, *, comm: CommLike = None
) -> Any:
    """`u`, with the `width` cells at each end of its leading axes filled from the neighbours.

    Corners are filled too, and cells beyond an open boundary keep their values. Collective.

    Args:
        u: This rank's block with its halo, or a pytree of them.
        grid: The ranks' layout.
        width: The number of halo cells a side: one int, or one for each axis of the grid.
        comm: If given, it has to be the grid's.

    Returns:
        A pytree like `u`.

    Derivative:
        Linear. The transpose adds each halo cell to the cell that it mirrors.

    Example, on two ranks:
        >>> u = jnp.array([0, 1, 2, 0]) * 10 ** rw.rank()
        >>> rw.allgather(rw.halo_exchange(u, rw.Grid(2, periodic=True))).tolist()
        [[20, 1, 2, 10], [2, 10, 20, 1]]
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"rankwise: grid={grid!r} is no grid. Pass a rw.Grid.")
    group = _comm.resolve(grid.comm)
    if comm is not None and _comm.resolve(comm) is not group:
        raise ValueError(
            f"rankwise: comm={comm!r} is not the grid's. Pass comm to rw.Grid instead."
        )
    ndim = len(grid.shape)
    widths = [trees.static_int("width", item) for item in per_axis("width", width, ndim)]
    leaves, tree = trees.flatten(u, "u")
    for leaf in leaves:
        _check(leaf, widths)
    types = tuple((leaf.dtype, (None,) * ndim + leaf.shape[ndim:]) for leaf in leaves)

    # One axis after another. A strip includes the halo that earlier axes have filled, which
    # carries the corners along. Only strips enter the call, so `checkpoint` saves no whole block.
    margins = [(cells, cells) for cells in widths]
    for axis, cells in enumerate(widths):
        low, high = grid.neighbour(axis, -1), grid.neighbour(axis, 1)
        if cells == 0 or (low is None and high is None):
            continue
        strips = [
            jnp.stack(
                [lax.slice(leaf, *_box(leaf, margins, axis, at)) for at in (cells, -2 * cells)]
            )
            for leaf in leaves
        ]
        route = tuple(native.NO_PEER if peer is None else peer for peer in (low, high, high, low))
        name = f"halo_exchange(width={widths}) along axis {axis} of the grid {grid.shape}"
        name += ", periodic," * grid.periodic[axis]
        arrived = run(Kind.PERMUTE, name, group, strips, types, rows=2, local=route)
        for lane, peer, at in ((0, high, -cells), (1, low, 0)):
            if peer is not None:
                leaves = [
                    lax.dynamic_update_slice(leaf, pair[lane], _box(leaf, margins, axis, at)[0])
                    for leaf, pair in zip(leaves, arrived, strict=True)
                ]
        margins[axis] = (cells * (low is None), cells * (high is None))
    return tree.unflatten(leaves)


def _box(
    leaf: jax.Array, margins: list[tuple[int, int]], axis: int, at: int
) -> tuple[list[int], list[int]]:
    """The corners of the strip that starts `at` along `axis` and keeps off the other margins."""
    start, stop = [0] * leaf.ndim, list(leaf.shape)
    for other, (before, after) in enumerate(margins):
        start[other], stop[other] = before, stop[other] - after
    start[axis] = at % leaf.shape[axis]
    stop[axis] = start[axis] + margins[axis][0]
    return start, stop


def _check(leaf: jax.Array, widths: list[int]) -> None:
    if min(widths, default=0) < 0:
        raise ValueError(
            f"rankwise: width={widths} is negative. Pass the number of halo cells a side."
        )
    if leaf.ndim < len(widths):
        raise ValueError(
            f"rankwise: u of shape {leaf.shape} has fewer axes than the grid. Pass an array with "
            f"at least {len(widths)}."
        )
    for axis, cells in enumerate(widths):
        if leaf.shape[axis] < 3 * cells:
            raise ValueError(
                f"rankwise: a halo of width={cells} is wider than the block: along axis {axis}, u "
                f"of shape {leaf.shape} has {max(leaf.shape[axis] - 2 * cells, 0)} cells between "
                "its halos. Include the halo cells in u, or use a narrower halo or fewer ranks."
            )
