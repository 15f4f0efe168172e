"""The collectives, over pytrees."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankwise import _comm
from rankwise._comm import CommLike, Group
from rankwise._core import native, sites
from rankwise._core.native import Kind
from rankwise._jax import tracing
from rankwise._ops import reductions, trees
from rankwise._ops.reductions import OpLike
from rankwise._primitives.call import Call, Origin, Type
from rankwise._primitives.collectives import collective, result_shape


def run(
    kind: Kind,
    name: str,
    group: Group,
    leaves: Sequence[jax.Array],
    types: tuple[Type, ...],
    *,
    rows: int | None = None,
    **details: Any,
) -> list[jax.Array]:
    """One collective over all leaves. `types` is what the ranks compare; `rows` is `fused`'s."""
    call = Call(kind, group.rank, group.size, name, types, **details)
    apply = functools.partial(collective, call, Origin(group.slot, sites.here()))
    return trees.fused(apply, leaves, rows=rows, result_shape=functools.partial(result_shape, call))


def agree(claim: str, group: Group) -> None:
    """Has the ranks compare `claim` as they compare any call. It moves no data."""
    run(Kind.BCAST, claim, group, [jnp.zeros(0, np.uint8)], (), flags=native.UNLOGGED)


def check_root(root: Any, group: Group) -> int:
    root = trees.static_int("root", root)
    if not 0 <= root < group.size:
        raise ValueError(
            f"rankwise: root={root} is not one of the communicator's ranks. Pass 0 to "
            f"{group.size - 1}."
        )
    return root


def _reduce(
    kind: Kind,
    name: str,
    group: Group,
    leaves: list[jax.Array],
    op: OpLike,
    count: int,
    types: tuple[Type, ...] | None = None,
    rows: int | None = None,
    **details: Any,
) -> list[jax.Array]:
    how = reductions.resolve(op)
    how.check(leaves)
    types = types or trees.types_of(leaves)
    name = name.format(how.name)
    call = Call(kind, group.rank, group.size, name, types, how.core, object=how.object, **details)
    origin = Origin(group.slot, sites.here())

    def apply(x: jax.Array) -> jax.Array:
        return how.finish(collective(call, origin, how.prepare(x)), x.dtype, count)

    return trees.fused(apply, leaves, rows=rows, result_shape=functools.partial(result_shape, call))


def allreduce(
    x: Any, op: OpLike = "sum", *, replicated: bool = False, comm: CommLike = None
) -> Any:
    """The reduction over all ranks, bit for bit the same on each.

    With `replicated=True`, derivatives count the result once and not once for each rank.
    """
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    name, once = "allreduce({})", bool(replicated)
    results = _reduce(Kind.ALLREDUCE, name, group, leaves, op, group.size, replicated=once)
    return tree.unflatten(results)


def shared(x: Any, *, comm: CommLike = None) -> Any:
    """`x`, declared to be one value of which every rank holds a copy. Its cotangents are summed."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    if tracing.is_eager():
        return tree.unflatten(leaves)
    types = trees.types_of(leaves)
    return tree.unflatten(run(Kind.HOLD, "shared()", group, leaves, types, replicated=True))


def bcast(x: Any, root: int = 0, *, comm: CommLike = None) -> Any:
    """The root's `x`."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    root, types = check_root(root, group), trees.types_of(leaves)
    return tree.unflatten(run(Kind.BCAST, f"bcast(root={root})", group, leaves, types, root=root))


def reduce(x: Any, op: OpLike = "sum", *, root: int = 0, comm: CommLike = None) -> Any:
    """The reduction on the root, and zeros elsewhere."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    root = check_root(root, group)
    name = f"reduce({{}}, root={root})"
    return tree.unflatten(_reduce(Kind.REDUCE, name, group, leaves, op, group.size, root=root))


def prefix(x: Any, op: OpLike = "sum", *, exclusive: bool = False, comm: CommLike = None) -> Any:
    """The reduction over ranks up to this one. If `exclusive`, rank 0 gets the op's identity."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    if exclusive and reductions.resolve(op).core == "user":
        raise ValueError(
            "rankwise: exclusive=True needs the identity of op, which a user-defined op does not "
            "state. Use rw.shift(rw.prefix(x, op), periodic=False), and fill in rank 0."
        )
    name = "prefix({}, exclusive=True)" if exclusive else "prefix({})"
    count, flags = group.rank + (not exclusive), native.EXCLUSIVE * bool(exclusive)
    return tree.unflatten(_reduce(Kind.PREFIX, name, group, leaves, op, count, flags=flags))


def _move(x: jax.Array, source: int, destination: int) -> jax.Array:
    return x if source == destination else jnp.moveaxis(x, source, destination)


def _to_cut(leaf: jax.Array, name: str, axis: int, tiled: bool, group: Group) -> int:
    """Checks that the ranks can each take a block along `axis`."""
    axis = trees.axis_in(name, axis, leaf.ndim, leaf)
    length = leaf.shape[axis]
    if length % group.size if tiled else length != group.size:
        remedy = f"Pad it to a multiple of {group.size}, or use a ragged call such as rw.alltoallv"
        if not tiled:
            remedy = f"It needs length {group.size}, or a multiple of that with tiled=True"
        raise ValueError(
            f"rankwise: x of shape {leaf.shape} has length {length} along {name}={axis}, which "
            f"{group.size} ranks cannot share out. {remedy}."
        )
    return axis


def allgather(x: Any, *, axis: int = 0, tiled: bool = False, comm: CommLike = None) -> Any:
    """All ranks' `x`, stacked along a new `axis` or, if `tiled`, joined along that one."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    axes = [trees.axis_in("axis", axis, leaf.ndim + (not tiled), leaf) for leaf in leaves]
    blocks = [
        _move(leaf, at, 0) if tiled else jnp.expand_dims(leaf, 0)
        for leaf, at in zip(leaves, axes, strict=True)
    ]
    name = _with_axes("allgather", tiled, axis=axes)
    results = run(Kind.ALLGATHER, name, group, blocks, trees.types_of(leaves), rows=1)
    return tree.unflatten(_move(y, 0, at) for y, at in zip(results, axes, strict=True))


def reduce_scatter(
    x: Any, op: OpLike = "sum", *, axis: int = 0, tiled: bool = False, comm: CommLike = None
) -> Any:
    """This rank's block along `axis` of the reduction, as `lax.psum_scatter`."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    axes = [_to_cut(leaf, "axis", axis, tiled, group) for leaf in leaves]
    fronted = [_move(leaf, at, 0) for leaf, at in zip(leaves, axes, strict=True)]
    name, types = _with_axes("reduce_scatter", tiled, "{}", axis=axes), trees.types_of(leaves)
    results = _reduce(
        Kind.REDUCE_SCATTER, name, group, fronted, op, group.size, types, rows=group.size
    )
    return tree.unflatten(
        _move(y, 0, at) if tiled else y.squeeze(0) for y, at in zip(results, axes, strict=True)
    )


def alltoall(
    x: Any, split_axis: int = 0, concat_axis: int = 0, *, tiled: bool = False, comm: CommLike = None
) -> Any:
    """Sends block `r` along `split_axis` to rank `r`, as `lax.all_to_all`."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    splits = [_to_cut(leaf, "split_axis", split_axis, tiled, group) for leaf in leaves]
    concats = [trees.axis_in("concat_axis", concat_axis, leaf.ndim, leaf) for leaf in leaves]
    fronted = [_move(leaf, at, 0) for leaf, at in zip(leaves, splits, strict=True)]
    name = _with_axes("alltoall", tiled, split_axis=splits, concat_axis=concats)
    results = run(Kind.ALLTOALL, name, group, fronted, trees.types_of(leaves), rows=group.size)

    def arrange(y: jax.Array, split: int, concat: int) -> jax.Array:
        if not tiled or split == concat:
            return _move(y, 0, concat)
        blocks = _move(y.reshape(group.size, y.shape[0] // group.size, *y.shape[1:]), 1, split + 1)
        shape = list(blocks.shape[1:])
        shape[concat] *= group.size
        return _move(blocks, 0, concat).reshape(shape)

    return tree.unflatten(map(arrange, results, splits, concats))


def _with_axes(name: str, tiled: bool, *arguments: str, **axes: list[int]) -> str:
    shown = [f"{key}={'/'.join(map(str, sorted(set(at))))}" for key, at in axes.items() if any(at)]
    return f"{name}({', '.join([*arguments, *shown, *['tiled=True'] * bool(tiled)])})"


def gather(x: Any, root: int = 0, *, comm: CommLike = None) -> Any:
    """All ranks' `x`, of shape `(size, *x.shape)` on the root and `(0, *x.shape)` elsewhere."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    root, types = check_root(root, group), trees.types_of(leaves)
    blocks = [jnp.expand_dims(leaf, 0) for leaf in leaves]
    return tree.unflatten(
        run(Kind.GATHER, f"gather(root={root})", group, blocks, types, rows=1, root=root)
    )


def scatter(x: Any, root: int = 0, *, comm: CommLike = None) -> Any:
    """Row `rank` of the root's `x`. Elsewhere only `x.shape[1:]` and the dtype are read."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    root = check_root(root, group)
    results = scatter_rows(f"scatter(root={root})", group, leaves, root, group.size, ())
    return tree.unflatten(y.squeeze(0) for y in results)


def scatter_rows(
    name: str, group: Group, leaves: list[jax.Array], root: int, rows: int, counts: tuple[int, ...]
) -> list[jax.Array]:
    if group.rank == root:
        check_rows(
            leaves,
            rows,
            f"counts={counts} adds up to" if counts else "the root needs one for each rank,",
        )
    else:
        check_rows(leaves)
        leaves, rows = [leaf[:0] for leaf in leaves], 0
    types = trees.types_of(leaves, ragged=True)
    return run(Kind.SCATTER, name, group, leaves, types, rows=rows, root=root, counts=counts)


def check_rows(leaves: Sequence[jax.Array], rows: int | None = None, reason: str = "") -> None:
    for leaf in leaves:
        if leaf.ndim == 0:
            raise ValueError(
                "rankwise: x is a scalar, but this call works on rows. Give x an axis 0."
            )
        if rows is not None and leaf.shape[0] != rows:
            raise ValueError(
                f"rankwise: x of shape {leaf.shape} has {leaf.shape[0]} rows, but {reason} {rows}. "
                f"Pass x with {rows} rows."
            )


def barrier(*, comm: CommLike = None) -> None:
    """Returns when every rank has come here. Called eagerly, it flushes and blocks."""
    group = _comm.resolve(comm)
    call = Call(Kind.BARRIER, group.rank, group.size, "barrier()")
    collective(call, Origin(group.slot, sites.here()), np.zeros(0, np.uint8))
    if not tracing.is_staging():
        _comm.flush_own()
