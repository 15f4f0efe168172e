"""The `op` argument: what it may be, and what it does to dtypes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rankwise._core import mpi_library
from rankwise._core.native import Kind
from rankwise._ops import trees
from rankwise._primitives.lowering import wire_dtype

if TYPE_CHECKING:
    from mpi4py import MPI

OpLike: TypeAlias = "str | MPI.Op"


class Op(NamedTuple):
    name: str
    core: str  # What the core does, between `prepare` and `finish`.
    logical: bool = False
    object: int = 0

    def prepare(self, leaf: jax.Array, size: int) -> jax.Array:
        """What the core reduces over `size` ranks."""
        dtype = leaf.dtype
        if self.logical:
            return leaf if dtype == np.bool_ else leaf != 0
        if self.core == "sum" and dtype == np.bool_:
            return leaf.astype(np.int32)
        if self.name == "mean" and jnp.issubdtype(dtype, jnp.integer):
            return _to_digits(leaf, size)
        if self.name == "mean" and jnp.issubdtype(dtype, jnp.floating):
            return leaf.astype(wire_dtype(dtype, Kind.ALLREDUCE))  # So that it rounds only once.
        return leaf

    def finish(self, result: jax.Array, dtype: np.dtype, count: int) -> jax.Array:
        """`dtype` is that of the user's leaf, and `count` the number of ranks reduced."""
        if self.name == "mean":
            if not jnp.issubdtype(dtype, jnp.inexact):
                result = _from_digits(result, dtype)
                dtype = result.dtype
            result = result / max(count, 1)
        elif not self.name.startswith("MPI.L"):
            return result
        return result if result.dtype == dtype else result.astype(dtype)

    def check(self, leaves: Sequence[jax.Array]) -> None:
        for dtype in {leaf.dtype for leaf in leaves}:
            self._check(dtype)

    def _check(self, dtype: np.dtype) -> None:
        if trees.is_key(dtype):
            remedy = "Keys can only be moved: use rw.bcast or rw.random.key"
        elif self.core in ("max", "min") and dtype.kind == "c":
            remedy = "Complex numbers have no order: reduce abs(x) or x.real"
        elif self.name.startswith("MPI.") and jnp.issubdtype(dtype, jnp.inexact):
            remedy = 'It takes integers and bool: convert x, or use "any" or "all"'
        else:
            return
        raise TypeError(
            f"rankwise: op={self.name!r} makes no sense for x of dtype {dtype}. {remedy}."
        )


def _mean_dtype(dtype: np.dtype) -> type[np.floating]:
    return np.float64 if dtype.itemsize == 8 else np.float32


def _to_digits(x: jax.Array, size: int) -> jax.Array:
    """Integers in a form whose sum over `size` ranks cannot overflow.

    Narrow ones are widened. The others become two digits of half their width along a new last axis,
    since there may be no wider type, and a float would round before the sum cancels.
    """
    if size > 2**15:  # The sum of 16-bit digits may no longer fit.
        return x.astype(_mean_dtype(x.dtype))
    if x.dtype.itemsize < 4:
        return x.astype(np.int32)
    bits = 4 * x.dtype.itemsize
    return jnp.stack([x >> bits, x & (2**bits - 1)], axis=-1)


def _from_digits(total: jax.Array, dtype: np.dtype) -> jax.Array:
    """The sum of leaves of `dtype`, as a float."""
    real = _mean_dtype(dtype)
    if dtype.itemsize < 4 or jnp.issubdtype(total.dtype, jnp.floating):
        return total.astype(real)
    bits, high, low = 4 * dtype.itemsize, total[..., 0], total[..., 1]
    return (high + (low >> bits)).astype(real) * 2.0**bits + (low & (2**bits - 1)).astype(real)


_NAMED = {
    **{name: Op(name, name) for name in ("sum", "prod", "max", "min")},
    "mean": Op("mean", "sum"),
    "any": Op("any", "or", logical=True),
    "all": Op("all", "and", logical=True),
}
_PREDEFINED = {
    **{name.upper(): _NAMED[name] for name in ("sum", "prod", "max", "min")},
    **{
        prefix + core.upper(): Op(f"MPI.{prefix}{core.upper()}", core, logical=prefix == "L")
        for prefix in "LB"
        for core in ("and", "or", "xor")
    },
}


def resolve(op: OpLike) -> Op:
    if isinstance(op, str) and op in _NAMED:
        return _NAMED[op]
    mpi, shown = mpi_library.loaded(), repr(op)
    if mpi is not None and isinstance(op, mpi.Op):
        for name, found in _PREDEFINED.items():
            if op == getattr(mpi, name):
                return found
        unfit = [
            name
            for name in ("OP_NULL", "MAXLOC", "MINLOC", "REPLACE", "NO_OP")
            if op == getattr(mpi, name)
        ]
        if not unfit:
            return Op("a user-defined op", "user", object=mpi_library.number_of(op))
        shown = f"MPI.{unfit[0]}"
    raise (ValueError if isinstance(op, str) or shown.startswith("MPI.") else TypeError)(
        f"rankwise: op={shown} is no reduction of arrays. Pass one of "
        f"{', '.join(map(repr, _NAMED))}, or an MPI.Op such as MPI.SUM that has not been freed."
    )
