"""Ranks as a Cartesian grid."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankwise import _comm
from rankwise._comm import Comm, CommLike
from rankwise._ops import trees
from rankwise._ops.ragged import allgatherv


def per_axis(name: str, value: Any, ndim: int) -> tuple[Any, ...]:
    values = tuple(value) if np.ndim(value) else (value,) * ndim
    if len(values) != ndim:
        raise ValueError(
            f"rankwise: {name}={value!r} does not fit a grid with {ndim} axes. Pass one value, or "
            "one for each axis."
        )
    return values


def _ints(name: str, value: Any) -> tuple[int, ...]:
    return tuple(trees.static_int(name, item) for item in (value if np.ndim(value) else [value]))


def _even_factors(number: int, count: int) -> tuple[int, ...]:
    """The `count` factors of `number`, largest first, whose largest is smallest."""
    if count <= 1:
        return (number,) * count
    return min(
        tuple(sorted((factor, *_even_factors(number // factor, count - 1)), reverse=True))
        for factor in range(1, math.isqrt(number) + 1)
        if number % factor == 0
    )


class Grid:
    """Ranks as a row-major Cartesian grid. Making one does not communicate.

    Args:
        shape: The number of ranks along each axis. Each -1 is filled in, as evenly as can be.
        periodic: Whether the grid wraps around: one bool, or one for each axis.
        comm: The communicator. The default is `rw.world()`.

    Attributes:
        shape: The number of ranks along each axis.
        periodic: A bool for each axis.
        coords: This rank's place in the grid.
        comm: The communicator.

    Example, on two ranks:
        >>> grid = rw.Grid((-1, 1), periodic=(True, False))
        >>> grid.shape
        (2, 1)
        >>> grid.coords == (rw.rank(), 0)
        True
    """

    shape: tuple[int, ...]
    periodic: tuple[bool, ...]
    coords: tuple[int, ...]
    comm: Any

    def __init__(
        self,
        shape: int | Sequence[int],
        periodic: bool | Sequence[bool] = False,
        *,
        comm: CommLike = None,
    ) -> None:
        group, given = _comm.resolve(comm), _ints("shape", shape)
        fixed = math.prod(length for length in given if length != -1)
        valid = all(length == -1 or length > 0 for length in given)
        if not valid or (group.size % fixed if -1 in given else group.size != fixed):
            example = _even_factors(group.size, len(given) or 1)
            raise ValueError(
                f"rankwise: a grid of shape={given} does not fit {group.size} ranks. Pass lengths "
                f"whose product is {group.size}, such as {example}; each -1 is filled in."
            )
        filling = iter(_even_factors(group.size // fixed, given.count(-1)))
        self.shape = tuple(next(filling) if length == -1 else length for length in given)
        self.periodic = tuple(map(bool, per_axis("periodic", periodic, len(given))))
        self.coords = tuple(map(int, np.unravel_index(group.rank, self.shape)))
        self.comm = _comm.world() if comm is None else comm

    def __repr__(self) -> str:
        return f"Grid(shape={self.shape}, periodic={self.periodic}, coords={self.coords})"

    def _axis(self, name: str, axis: int) -> int:
        ndim, axis = len(self.shape), trees.static_int(name, axis)
        if not -ndim <= axis < ndim:
            raise ValueError(f"rankwise: {name}={axis} is no axis of {self}. Pass 0 to {ndim - 1}.")
        return axis % ndim

    def neighbour(self, axis: int, offset: int) -> int | None:
        """The rank `offset` steps away from this one.

        Args:
            axis: An axis of the grid.
            offset: The number of steps, which may be negative.

        Returns:
            A rank of the grid's communicator, or `None` beyond an open boundary.

        Example, on two ranks:
            >>> rw.Grid(2, periodic=True).neighbour(0, 1) == 1 - rw.rank()
            True
            >>> print(rw.Grid(2).neighbour(0, 2))
            None
        """
        axis, coords = self._axis("axis", axis), list(self.coords)
        coords[axis] += trees.static_int("offset", offset)
        if not self.periodic[axis] and not 0 <= coords[axis] < self.shape[axis]:
            return None
        return int(np.ravel_multi_index(coords, self.shape, mode="wrap"))

    def _edges(self, global_shape: int | Sequence[int]) -> list[list[int]]:
        """Where the blocks start and end along each axis. One beyond the grid's is one block."""
        lengths = _ints("global_shape", global_shape)
        if len(lengths) < len(self.shape) or min(lengths, default=0) < 0:
            raise ValueError(
                f"rankwise: global_shape={lengths} does not fit {self}. Pass a length for each of "
                "its axes."
            )
        return [
            [index * (length // parts) + min(index, length % parts) for index in range(parts + 1)]
            for length, parts in itertools.zip_longest(lengths, self.shape, fillvalue=1)
        ]

    def slices(self, global_shape: int | Sequence[int]) -> tuple[slice, ...]:
        """This rank's block of an array. The first ranks along an axis take the remainder.

        Args:
            global_shape: The shape of the whole array. The grid splits its leading axes.

        Returns:
            A slice for each axis of the grid. It is empty where there are more ranks than cells.

        Example, on two ranks:
            >>> (rows,) = rw.Grid(2).slices((5, 4))
            >>> rows == [slice(0, 3), slice(3, 5)][rw.rank()]
            True
        """
        pairs = zip(self._edges(global_shape), self.coords, strict=False)
        return tuple(slice(edges[coord], edges[coord + 1]) for edges, coord in pairs)

    def gather(self, block: Any, global_shape: int | Sequence[int]) -> Any:
        """The whole array, on every rank, from the blocks that `slices` describes. Collective.

        Args:
            block: This rank's block, without a halo, or a pytree of blocks.
            global_shape: The shape of the whole array, or of its leading axes.

        Returns:
            A pytree like `block`, of whole arrays.

        Derivative:
            Linear. The transpose sums the ranks' cotangents, and gives each rank its block.

        Example, on two ranks:
            >>> grid = rw.Grid(2)
            >>> grid.gather(jnp.arange(5)[grid.slices(5)], 5).tolist()
            [0, 1, 2, 3, 4]
        """
        ndim, all_edges = len(self.shape), self._edges(global_shape)
        lengths = [np.diff(edges).tolist() for edges in all_edges]
        shapes = list(itertools.product(*lengths[:ndim]))
        counts = [math.prod(shape) for shape in shapes]
        rank = _comm.rank(comm=self.comm)
        expected = (*shapes[rank], *(length for (length,) in lengths[ndim:]))
        leaves, tree = trees.flatten(block, "block")
        for leaf in leaves:
            if leaf.shape[: len(expected)] != expected:
                raise ValueError(
                    f"rankwise: block has shape {leaf.shape}, but this rank's part of "
                    f"global_shape={global_shape} is {expected}. Pass the block without its halo."
                )

        def assemble(rows: jax.Array) -> jax.Array:
            pieces = zip(jax.lax.split(rows, counts), shapes, strict=True)
            parts = [piece.reshape((*shape, *rows.shape[1:])) for piece, shape in pieces]
            for axis in reversed(range(ndim)):
                step = self.shape[axis]
                parts = [
                    jnp.concatenate(parts[at : at + step], axis)
                    for at in range(0, len(parts), step)
                ]
            return parts[0]

        flat = [leaf.reshape(counts[rank], *leaf.shape[ndim:]) for leaf in leaves]
        return tree.unflatten(map(assemble, allgatherv(flat, counts, comm=self.comm)))

    def sub(self, axes: int | Sequence[int]) -> "Grid":
        """The grid of the ranks that differ from this one only along `axes`. Collective.

        Args:
            axes: The axes to keep, in the order that they take in the result.

        Returns:
            A `Grid` on a new `Comm`, which `.comm.free()` releases.

        Example, on two ranks:
            >>> row = rw.Grid((2, 1)).sub(1)
            >>> row.shape, row.comm.size
            ((1,), 1)
            >>> row.comm.free()
        """
        kept = [self._axis("axes", axis) for axis in _ints("axes", axes)]
        if len(set(kept)) < len(kept):
            raise ValueError(f"rankwise: axes={axes!r} names an axis twice. Name each once.")

        def position(chosen: list[int]) -> int:
            index = 0
            for axis in chosen:
                index = index * self.shape[axis] + self.coords[axis]
            return index

        others = [axis for axis in range(len(self.shape)) if axis not in kept]
        parent = self.comm if isinstance(self.comm, Comm) else Comm(self.comm)
        comm = parent.split(position(others), position(kept))
        if parent is not self.comm:
            parent.free()
        return Grid(
            [self.shape[axis] for axis in kept], [self.periodic[axis] for axis in kept], comm=comm
        )
