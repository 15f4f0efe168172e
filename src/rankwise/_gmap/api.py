"""`gmap` and `pmap`."""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rankwise._comm import CommLike, Group, resolve
from rankwise._dispatch.jit import jit
from rankwise._gmap.arguments import Arguments, Axes, Signature, axes_by_leaf, check_axes, position
from rankwise._gmap.planner import Planner
from rankwise._gmap.program import Axis, MappedMask, Program, on_bits, refuse_references
from rankwise._gmap.ranks import RowsOnRanks
from rankwise._gmap.rows import Rows
from rankwise._gmap.schedule import Layout, Schedule, enclosing, has_loop, lay_out
from rankwise._jax import jaxprs, tracing
from rankwise._jax.patches.axis_names import named_axes
from rankwise._ops.collectives import agree


def gmap(
    f: Callable[..., Any],
    schedule: Schedule,
    *,
    axis_name: Hashable | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    comm: CommLike = None,
    local: bool = False,
) -> Callable[..., Any]:
    """Map `f` over a batch as `jax.vmap` does, and run the batch as `schedule` says.

    Args:
        f: A function of one row. It is traced and compiled, as by `jax.jit`.
        schedule: A list of `(loop, size)`, outermost first. The loops are `"sequential"` (a
            compiled loop), `"vectorized"` (one batched computation; last only), `"parallel"` (this
            process's devices) and `"distributed"` (the ranks of `comm`). One size may be None, for
            the rest of the batch, and then the others need not divide the batch.
            `("distributed", None)` means all ranks, and does not count as that one.
        axis_name: The name of the whole batch for `lax.psum` and the other collectives.
        in_axes: As for `jax.vmap`.
        out_axes: As for `jax.vmap`.
        comm: The communicator of a distributed loop. The default is all ranks.
        local: If false, every rank passes the whole batch and gets the whole result, and
            derivatives are those of `vmap` on every rank. If true, each rank passes and gets only
            its own rows, and all ranks must have equally many.

    Returns:
        The mapped function. It raises `ValueError` if the schedule does not fit its batch.

    Derivative:
        That of `jax.vmap(f)`. With `local=True`, `jax.grad` gives the gradient of the sum of all
        ranks' losses with respect to this rank's arguments, and `rw.grad` that of their mean.

    Example, on two ranks, each of which takes two rows, one at a time:
        >>> def centre(x):
        ...     return x - jax.lax.pmean(x, "batch")
        >>> schedule = [("distributed", None), ("sequential", None)]
        >>> print(rw.gmap(centre, schedule, axis_name="batch")(jnp.array([1.0, 2.0, 3.0, 6.0])))
        [-2. -1.  0.  3.]
    """
    if not callable(f):
        raise TypeError(f"rankwise: gmap got {f!r} to map. Pass a function of one row.")
    check_axes(in_axes, "in_axes")
    check_axes(out_axes, "out_axes")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    schedule = copy.deepcopy(schedule)
    distributed = has_loop(schedule, "distributed")
    task = _Task(f, axis_name, out_axes, local)

    def gmapped(
        signature: Signature, layout: Layout, ranks: Group | None, leaves: list[Any]
    ) -> Any:
        return task.run(signature, layout, ranks, leaves)

    compiled = (jit if distributed else jax.jit)(gmapped, static_argnums=(0, 1, 2))

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs, in_axes)
        ranks = resolve(comm) if distributed else None
        layout = lay_out(schedule, arguments.rows, ranks, local)

        def call(signature: Signature, leaves: list[Any]) -> Any:
            leaves = list(map(layout.devices.adopt, leaves, signature.axes))
            return compiled(signature, layout, ranks, leaves)

        signature, leaves = arguments.split(fix_known=False)
        try:
            return call(signature, leaves)
        except (TypeError, IndexError):
            # Perhaps `f` needs the value of an unmapped argument, which it has under `vmap`.
            signature, fewer = arguments.split(fix_known=True)
            if len(fewer) == len(leaves):
                raise
        return call(signature, fewer)

    return mapped


def pmap(
    f: Callable[..., Any],
    axis_name: Hashable | None = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
) -> Callable[..., Any]:
    """Map `f` with one row on each of this process's devices: `gmap` with one parallel loop.

    It nests, as long as the batch sizes multiply to at most the number of devices. It does not
    communicate between ranks.

    Args:
        f: A function of one row. It is traced and compiled, as by `jax.jit`.
        axis_name: The name of the batch for `lax.psum` and the other collectives.
        in_axes: As for `jax.vmap`.
        out_axes: As for `jax.vmap`.

    Returns:
        The mapped function. Its results are sharded along the mapped axis.

    Derivative:
        That of `jax.vmap(f)`.

    Example, with any number of devices:
        >>> x = jnp.arange(1.0, jax.local_device_count() + 1)
        >>> shares = rw.pmap(lambda row: row / jax.lax.psum(row, "devices"), "devices")(x)
        >>> print(jnp.allclose(shares, x / x.sum()))
        True
    """
    return gmap(f, [("parallel", None)], axis_name=axis_name, in_axes=in_axes, out_axes=out_axes)


@dataclass(frozen=True)
class _Task:
    """What is traced and compiled for each signature and layout."""

    f: Callable[..., Any]
    name: Hashable | None
    out_axes: Any
    local: bool

    def run(self, signature: Signature, layout: Layout, comm: Any, leaves: list[Any]) -> Any:
        rows = Rows(layout.counts)
        if len(layout.counts) > 1:
            rows = RowsOnRanks(layout.counts, comm.rank, comm=comm, replicated=not self.local)
            if self.local and self.name is not None:  # Its collectives count on equal shares.
                agree(f"gmap(local=True) over {rows.count} rows", comm)
        axis = Axis(self.name, rows, layout.devices, layout.vector, named_axes())
        mapped = tuple(entry is not None for entry in signature.axes)
        pairs = list(zip(leaves, signature.axes, strict=True))
        refuse_references(jax.typeof(x) for x, a in pairs if a is not None)
        types = [jax.typeof(x) if a is None else jaxprs.row_type(x, a) for x, a in pairs]

        def one_row(*traced: Any) -> Any:
            args, kwargs = signature.rebuild(traced)
            return self.f(*args, **kwargs)

        with axis.in_scope(), enclosing(layout.claims):
            jaxpr, structure = jaxprs.trace(one_row, types)
        result_types = structure.unflatten(jaxpr.out_avals)
        out_axes = axes_by_leaf(self.out_axes, result_types, "out_axes")
        paths = jax.tree.leaves_with_path(result_types)
        names = [f"result{jax.tree_util.keystr(path)}" for path, _ in paths]
        program = _plan(axis, jaxpr, mapped, out_axes, names)

        results = program.run(*(x if a is None else self._enter(axis, x, a) for x, a in pairs))
        return structure.unflatten(
            tracing.with_weak_type(self._leave(axis, y, flag, out_axis, name), aval.weak_type)
            for y, flag, out_axis, name, aval in zip(
                results, program.mapped, out_axes, names, jaxpr.out_avals, strict=True
            )
        )

    def _enter(self, axis: Axis, x: Any, in_axis: int) -> jax.Array:
        x = jnp.moveaxis(x, in_axis, 0)
        sharding = jax.typeof(x).sharding
        if any(sharding.spec[:1]) and len(x) > axis.width:  # no loop runs along an explicit axis
            x = jax.sharding.reshard(x, sharding.update(spec=jax.P(None, *sharding.spec[1:])))
        return axis.devices.split(x if self.local else axis.rows.own(axis.rows.share([x])[0]))

    def _leave(self, axis: Axis, y: Any, mapped: bool, out_axis: int | None, name: str) -> Any:
        if out_axis is None:
            return y
        if not mapped:
            y = lax.broadcast(y, (axis.rows.count if self.local else axis.rows.size,))
        elif not self.local:
            y = on_bits(axis.rows.gather)(y)
        out_axis = position(out_axis, y.ndim, f"the mapped {name}")
        return axis.devices.split(jnp.moveaxis(y, 0, out_axis), out_axis)


def _plan(
    axis: Axis, jaxpr: Any, mapped: MappedMask, out_axes: Axes, names: Sequence[str]
) -> Program:
    for precise in (False, True):
        program = Planner(axis, precise).plan(jaxpr, mapped)
        triples = zip(names, program.mapped, out_axes, strict=True)
        wrong = [name for name, flag, out_axis in triples if flag and out_axis is None]
        if not wrong:
            return program
    raise ValueError(
        f"rankwise: out_axes is None for {', '.join(wrong)}, which differs from row to row. "
        "Give it an axis, or reduce it with a collective such as lax.psum."
    )
