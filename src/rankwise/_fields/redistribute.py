"""Moving an array from the blocks of one grid to those of another."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from rankwise._comm import CommLike, Group
from rankwise._fields import blocks
from rankwise._fields.exchange import Boxes, exchange
from rankwise._fields.grid import Grid, check_blocks, group_of, whole_shape
from rankwise._ops import trees
from rankwise._ops.structure import structure_of
from rankwise._ops.typing import HostArray, Tree


def redistribute(
    block: Tree | HostArray,
    shape: int | Sequence[int],
    source: Grid,
    dest: Grid,
    *,
    comm: CommLike = None,
) -> Tree:
    """Moves an array from the blocks of one grid to those of another, in one exchange. Collective.

    Args:
        block: `whole[source.slices(shape)]`, or a pytree of such blocks. It may be empty.
        shape: The shape of the whole array, or of those leading axes that either grid splits.
        source: The grid that holds the array now.
        dest: A grid of the same ranks. It may have another number of axes.
        comm: If given, it has to be that of `source`.

    Returns:
        `whole[dest.slices(shape)]`, in a pytree like `block`.

    Derivative:
        Linear. Its transpose is the redistribution from `dest` to `source`.

    Example, on two ranks, from rows to columns:
        >>> rows, columns = rw.Grid((2, 1)), rw.Grid((1, 2))
        >>> whole = jnp.arange(6).reshape(2, 3)
        >>> block = rw.redistribute(whole[rows.slices((2, 3))], (2, 3), rows, columns)
        >>> block.tolist() == [[[0, 1], [3, 4]], [[2], [5]]][rw.rank()]
        True
    """
    group, other = group_of(source, comm, "source"), group_of(dest, None, "dest")
    if set(group.members) != set(other.members):
        raise ValueError(
            f"rankwise: source is on {group.name} and dest on {other.name}, which have different "
            "ranks. Make both grids on one communicator."
        )
    whole = whole_shape(dest, whole_shape(source, shape, "shape"), "shape")
    leaves, tree = trees.flatten(block, "block")
    check_blocks(leaves, source, whole)
    name = f"redistribute({whole}, from the grid {source.shape} to {dest.shape})"
    whole = whole[: max(len(source.shape), len(dest.shape))]

    def cells_of(grid: Grid, rank: int) -> tuple[slice, ...]:
        return blocks.slices(whole, grid.shape, list(map(int, np.unravel_index(rank, grid.shape))))

    def boxes(held: Grid, by: Grid) -> Boxes:
        parts = by.shape + (1,) * (len(whole) - len(by.shape))
        cuts = list(map(blocks.overlaps, cells_of(held, group.rank), whole, parts))
        return Boxes(cuts, range(group.size))

    leaves = exchange(
        name, structure_of(block), group, leaves, boxes(source, dest), boxes(dest, source)
    )
    if group.members != other.members:
        shapes = [blocks.shape_of(cells_of(dest, rank)) for rank in (group.rank, other.rank)]
        leaves = _renumber(name, group, other, leaves, *shapes)
    return tree.unflatten(leaves)


def _renumber(
    name: str,
    group: Group,
    other: Group,
    leaves: list[jax.Array],
    held: tuple[int, ...],
    wanted: tuple[int, ...],
) -> list[jax.Array]:
    """Hands the block of rank `r` of `group` to the process that is rank `r` of `other`."""
    receiver = group.members.index(other.members[group.rank])
    sent = Boxes([[length] for length in held], [receiver])
    return exchange(
        name, "", group, leaves, sent, Boxes([[length] for length in wanted], [other.rank])
    )
