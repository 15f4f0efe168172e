"""Arithmetic on this rank's part of a distributed vector, held as a list of leaves."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rankwise._ops import trees

Vector: TypeAlias = list[jax.Array]


def flatten(x: object, name: str) -> tuple[Vector, jax.tree_util.PyTreeDef]:
    """The leaves as floats, or as complex numbers, without weak types."""
    leaves, tree = trees.flatten(x, name)
    if any(trees.is_key(leaf.dtype) for leaf in leaves):
        raise TypeError(f"rankwise: {name} holds PRNG keys, which are no vector. Pass numbers.")
    return [jnp.asarray(leaf, jnp.result_type(leaf.dtype, float)) for leaf in leaves], tree


def check_alike(
    name: str,
    leaves: Sequence[jax.Array | jax.ShapeDtypeStruct],
    tree: jax.tree_util.PyTreeDef,
    other_name: str,
    others: Vector,
    other_tree: jax.tree_util.PyTreeDef,
) -> None:
    shapes, expected = [x.shape for x in leaves], [x.shape for x in others]
    if tree != other_tree or shapes != expected:
        raise ValueError(
            f"rankwise: {name} has the shapes {tree.unflatten(shapes)}, but {other_name} has "
            f"{other_tree.unflatten(expected)}. Each has to be this rank's part of a vector, with "
            "the same structure and shapes."
        )


def sum_dtype(x: Vector) -> np.dtype:
    """The dtype in which sums over all leaves accumulate."""
    return functools.reduce(jnp.promote_types, [leaf.dtype for leaf in x], np.dtype(np.float32))


def total(terms: Vector) -> jax.Array:
    dtype = sum_dtype(terms)
    return sum((jnp.sum(leaf, dtype=dtype) for leaf in terms), jnp.zeros((), dtype))


def dot(a: Vector, b: Vector) -> jax.Array:
    dtype = sum_dtype(a + b)
    return total([x.astype(dtype).conj() * y.astype(dtype) for x, y in zip(a, b, strict=True)])


def largest(x: Vector) -> jax.Array:
    """The largest magnitude, or zero."""
    dtype = jnp.finfo(sum_dtype(x)).dtype
    # The maximum of no numbers has a NaN for a tangent, and a constant would have none.
    leaves = [lax.abs(leaf).astype(dtype).ravel() for leaf in x]
    peaks = [jnp.max(leaf) if leaf.size else jnp.sum(leaf) for leaf in leaves]
    return jnp.max(jnp.stack(peaks)) if peaks else jnp.zeros((), dtype)


def scale(factor: jax.Array, x: Vector) -> Vector:
    return [factor.astype(leaf.dtype) * leaf for leaf in x]


def axpy(factor: jax.Array, x: Vector, y: Vector) -> Vector:
    """`factor * x + y`."""
    return list(map(jnp.add, scale(factor, x), y))
