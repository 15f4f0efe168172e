"""Filling the halo of a block from its neighbours on a grid, and adding it back to them.

Both go along one axis after another. A strip includes the halo that earlier axes fill, which
carries the corners along. Only strips enter a call, so `checkpoint` saves no whole block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rankwise._comm import CommLike
from rankwise._core import native
from rankwise._core.native import Kind
from rankwise._fields.grid import Grid, group_of, per_axis
from rankwise._ops import trees
from rankwise._ops.collectives import run
from rankwise._ops.point_to_point import tie
from rankwise._ops.structure import structure_of
from rankwise._ops.typing import HostArray, Tree

Boundary: TypeAlias = str | HostArray | jax.Array | None
_MODES = ("edge", "reflect", "symmetric")


def halo_exchange(
    u: Tree | HostArray,
    grid: Grid,
    width: int | Sequence[int] = 1,
    *,
    axes: int | Sequence[int] | None = None,
    boundary: Boundary | Sequence[Boundary] = None,
    comm: CommLike = None,
) -> Tree:
    """Fills the `width` cells at each end of a block from its neighbours, corners too. Collective.

    Args:
        u: This rank's block with its halo, or a pytree of them. A block is at least as wide as
            the halo.
        grid: The ranks' layout.
        width: The number of halo cells a side: one int, or one for each axis of the grid.
        axes: The axis of `u` that each axis of the grid splits. The default is the leading ones.
        boundary: What fills the cells beyond an open boundary, as `jnp.pad` of the whole array
            would: a number, "edge", "reflect" or "symmetric". With `None` they keep their values.
            It may be one for each axis of the grid, and a number may be traced.
        comm: If given, it has to be the grid's.

    Returns:
        A pytree like `u`.

    Derivative:
        Linear in `u` and `boundary` together. Without a `boundary`, its transpose is
        `halo_accumulate`.

    Example, on two ranks:
        >>> u = jnp.array([0, 1, 2, 0]) * 10 ** rw.rank()
        >>> rw.allgather(rw.halo_exchange(u, rw.Grid(2, periodic=True))).tolist()
        [[20, 1, 2, 10], [2, 10, 20, 1]]
        >>> rw.allgather(rw.halo_exchange(u, rw.Grid(2), boundary="edge")).tolist()
        [[1, 1, 2, 10], [2, 10, 20, 20]]
    """
    halo = _Halo("halo_exchange", u, grid, width, axes, comm)
    halo.set_boundaries(boundary)
    for axis, cells in enumerate(halo.widths):
        if cells == 0:
            continue
        for side, strips in halo.trade(axis, cells, -2 * cells).items():
            halo.write(axis, side * -cells, strips)
        halo.fill_boundaries(axis)
    return halo.tree.unflatten(halo.leaves)


def halo_accumulate(
    u: Tree | HostArray,
    grid: Grid,
    width: int | Sequence[int] = 1,
    *,
    axes: int | Sequence[int] | None = None,
    comm: CommLike = None,
) -> Tree:
    """Adds each halo cell to the cell that it mirrors, and sets it to zero. Collective.

    This completes a deposit or an assembly that has spilled over the edges of the blocks. Cells
    beyond an open boundary mirror none, and keep their values.

    Args:
        u: This rank's block with its halo, or a pytree of them.
        grid: The ranks' layout.
        width: The number of halo cells a side: one int, or one for each axis of the grid.
        axes: The axis of `u` that each axis of the grid splits. The default is the leading ones.
        comm: If given, it has to be the grid's.

    Returns:
        A pytree like `u`.

    Derivative:
        Linear. Its transpose is `halo_exchange`.

    Example, on two ranks:
        >>> u = jnp.array([1, 0, 0, 2]) * 10 ** rw.rank()
        >>> rw.allgather(rw.halo_accumulate(u, rw.Grid(2, periodic=True))).tolist()
        [[0, 20, 10, 0], [0, 2, 1, 0]]
    """
    halo = _Halo("halo_accumulate", u, grid, width, axes, comm)
    for axis, cells in reversed(list(enumerate(halo.widths))):
        if cells == 0:
            continue
        for side, strips in halo.trade(axis, 0, -cells).items():
            inner = -2 * cells if side else cells
            halo.write(axis, inner, list(map(jnp.add, halo.read(axis, inner), strips)))
            halo.write(axis, side * -cells, list(map(jnp.zeros_like, strips)))
    return halo.tree.unflatten(halo.leaves)


class _Halo:
    """The blocks of one call, as it changes them. An `axis` is the grid's, and side 0 is low."""

    def __init__(
        self,
        call: str,
        u: object,
        grid: Grid,
        width: int | Sequence[int],
        axes: int | Sequence[int] | None,
        comm: CommLike,
    ) -> None:
        self.group, self.grid, ndim = group_of(grid, comm), grid, len(grid.shape)
        self.widths = [trees.static_int("width", item) for item in per_axis("width", width, ndim)]
        self.leaves, self.tree = trees.flatten(u, "u")
        self.structure = structure_of(u)
        self.axes = [_array_axes(leaf, axes, self.widths) for leaf in self.leaves]
        self.peers = [(grid.neighbour(axis, -1), grid.neighbour(axis, 1)) for axis in range(ndim)]
        self.boundaries: Sequence[Boundary] = [None] * ndim
        self.name = f"{call}(width={self.widths})"

    def set_boundaries(self, boundary: Boundary | Sequence[Boundary]) -> None:
        self.boundaries = per_axis("boundary", boundary, len(self.widths))  # type: ignore[arg-type]
        numbers = [fill for fill in self.boundaries if fill is not None and not _is_mode(fill)]
        for fill in numbers:
            if isinstance(fill, str) or not jnp.isscalar(fill):
                raise ValueError(
                    f"rankwise: boundary={boundary!r} is not valid. Pass a number, "
                    f"{', '.join(map(repr, _MODES))} or None, or one of these for each axis."
                )
        if numbers:  # A rank in the interior reads none, but has to take part in their derivative.
            self.leaves = tie(self.leaves, numbers, comm=self.group)

    def read(self, axis: int, at: int, cells: int | None = None) -> list[jax.Array]:
        """The strips that start `at` along `axis`. They are as wide as the halo by default."""
        return [
            lax.slice(leaf, *self._box(leaf, axes, axis, at, cells or self.widths[axis]))
            for leaf, axes in zip(self.leaves, self.axes, strict=True)
        ]

    def write(self, axis: int, at: int, strips: list[jax.Array]) -> None:
        self.leaves = [
            lax.dynamic_update_slice(leaf, strip, self._box(leaf, axes, axis, at, 0)[0])
            for leaf, axes, strip in zip(self.leaves, self.axes, strips, strict=True)
        ]

    def _box(
        self, leaf: jax.Array, axes: list[int], axis: int, at: int, cells: int
    ) -> tuple[list[int], list[int]]:
        """The corners of a strip. It keeps off the halo cells that no earlier axis fills."""
        start, stop = [0] * leaf.ndim, list(leaf.shape)
        for other, (along, width) in enumerate(zip(axes, self.widths, strict=True)):
            low, high = (
                other < axis and (peer is not None or self.boundaries[other] is not None)
                for peer in self.peers[other]
            )
            start[along] += 0 if low else width
            stop[along] -= 0 if high else width
        start[axes[axis]] = at % leaf.shape[axes[axis]]
        stop[axes[axis]] = start[axes[axis]] + cells
        return start, stop

    def trade(self, axis: int, down: int, up: int) -> dict[int, list[jax.Array]]:
        """Sends the strips that start at `down` and `up`, and gives what came from each side."""
        low, high = self.peers[axis]
        if low is None and high is None:
            return {}
        pairs = zip(self.read(axis, down), self.read(axis, up), strict=True)
        types = tuple(
            (leaf.dtype, tuple(None if at in axes else n for at, n in enumerate(leaf.shape)))
            for leaf, axes in zip(self.leaves, self.axes, strict=True)
        )
        route = tuple(native.NO_PEER if peer is None else peer for peer in (low, high, high, low))
        name = f"{self.name} along axis {axis} of the grid {self.grid.shape}"
        name += ", periodic," * self.grid.periodic[axis]
        if any(axes != sorted(axes) for axes in self.axes):  # The types show only which are split.
            name += f" with axes={self.axes[0]}"
        strips = [jnp.stack(pair) for pair in pairs]
        arrived = run(
            Kind.PERMUTE,
            name,
            self.group,
            strips,
            types,
            rows=2,
            local=route,
            structure=self.structure,
        )
        sides = [side for side in (1, 0) if self.peers[axis][side] is not None]
        return {
            side: [lax.index_in_dim(x, 1 - side, keepdims=False) for x in arrived] for side in sides
        }

    def fill_boundaries(self, axis: int) -> None:
        """Pads the open sides. It follows `trade`: a reflection may reach the other halo."""
        fill, peers = self.boundaries[axis], self.peers[axis]
        for side in (0, 1):
            if fill is not None and peers[side] is None:
                self.write(
                    axis,
                    side * -self.widths[axis],
                    [
                        self._padding(leaf, axes, axis, side)
                        for leaf, axes in zip(self.leaves, self.axes, strict=True)
                    ],
                )

    def _padding(self, leaf: jax.Array, axes: list[int], axis: int, side: int) -> jax.Array:
        fill, width, along = self.boundaries[axis], self.widths[axis], axes[axis]
        if not _is_mode(fill):
            start, stop = self._box(leaf, axes, axis, 0, width)
            return jnp.full(np.subtract(stop, start), jnp.asarray(fill, leaf.dtype))
        cells = min(width + 1, leaf.shape[along] - width * self.peers[axis].count(None))
        at = -width - cells if side else width
        pads = np.zeros((leaf.ndim, 2), int)
        pads[along, side] = width
        padded = jnp.pad(lax.slice(leaf, *self._box(leaf, axes, axis, at, cells)), pads, str(fill))
        return lax.slice_in_dim(padded, side * cells, side * cells + width, axis=along)


def _is_mode(fill: Boundary) -> bool:
    return isinstance(fill, str) and fill in _MODES


def _array_axes(leaf: jax.Array, axes: int | Sequence[int] | None, widths: list[int]) -> list[int]:
    """The axis of `leaf` for each of the grid's, once it is known to have room for the halo."""
    if min(widths, default=0) < 0:
        raise ValueError(
            f"rankwise: width={widths} is negative. Pass the number of halo cells a side."
        )
    if leaf.ndim < len(widths):
        raise ValueError(
            f"rankwise: u of shape {leaf.shape} has fewer axes than the grid. Pass an array with "
            f"at least {len(widths)}."
        )
    given = range(len(widths)) if axes is None else per_axis("axes", axes, len(widths))
    named = [trees.static_int("axes", axis) for axis in given]
    found = [axis % leaf.ndim for axis in named if -leaf.ndim <= axis < leaf.ndim]
    if len(set(found)) < len(widths):
        raise ValueError(
            f"rankwise: axes={axes!r} does not fit u of shape {leaf.shape}. Name a different axis "
            f"of u for each of the grid's {len(widths)}."
        )
    for axis, cells in zip(found, widths, strict=True):
        if leaf.shape[axis] < 3 * cells:
            raise ValueError(
                f"rankwise: a halo of width={cells} is wider than the block: along axis {axis}, u "
                f"of shape {leaf.shape} has {max(leaf.shape[axis] - 2 * cells, 0)} cells between "
                "its halos. Include the halo cells in u, or use a narrower halo or fewer ranks."
            )
    return found
