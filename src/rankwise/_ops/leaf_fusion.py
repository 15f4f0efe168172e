"""From many leaves to one array for each dtype, and back."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from rankwise._jax import tracing
from rankwise._ops import trees
from rankwise._primitives import anchors, fusion
from rankwise._primitives.typing import Arrays, Shape


def by_dtype(dtypes: Sequence[DTypeLike]) -> list[list[int]]:
    groups: dict[DTypeLike, list[int]] = {}
    for index, dtype in enumerate(dtypes):
        groups.setdefault(dtype, []).append(index)
    return list(groups.values())


def _widths(shapes: Sequence[Shape], rows: int | None) -> list[int]:
    return [math.prod(s[1:]) if rows == 0 else math.prod(s) // (rows or 1) for s in shapes]


def join(leaves: Arrays, rows: int | None = None) -> tuple[jax.Array, Arrays]:
    """Leaves of one dtype as one array, and anchors that tell which of them have tangents.

    With `rows`, the call cuts or joins along axis 0, and every leaf makes that many rows.
    """
    if len(leaves) == 1:
        return leaves[0], []
    widths = _widths([leaf.shape for leaf in leaves], rows)
    whole = fusion.join(leaves, () if rows is None else (rows,), widths)
    return whole, anchors.of_each(leaves) if anchors.is_inexact(whole.dtype) else []


def split(
    whole: jax.Array,
    links: Arrays,
    shapes: Sequence[Shape],
    result_shape: Callable[[Shape], Shape],
    rows: int | None = None,
) -> Arrays:
    """The results for leaves of these shapes. That of a leaf without a tangent gets none."""
    if len(shapes) == 1:
        return [whole]
    parts = fusion.split(whole, _widths(shapes, rows), list(map(result_shape, shapes)))
    return anchors.follow(parts, links)


def fused(
    apply: Callable[..., jax.Array],
    leaves: Arrays,
    *,
    rows: int | None = None,
    result_shape: Callable[[Shape], Shape],
) -> list[jax.Array]:
    """Calls `apply(array, *anchors)` once for all leaves of each dtype."""
    if len(leaves) == 1 and not trees.is_key(leaves[0].dtype):
        return [apply(leaves[0])]
    arrays = [trees.key_data(leaf) for leaf in leaves]
    results = list(arrays)
    for group in by_dtype([array.dtype for array in arrays]):
        members = [arrays[index] for index in group]
        whole, links = join(members, rows)
        parts = split(apply(whole, *links), links, [x.shape for x in members], result_shape, rows)
        for index, part, member in zip(group, parts, members, strict=True):
            if jax.typeof(member).weak_type and part.dtype != np.bool_:
                part = tracing.with_weak_type(part, True)
            results[index] = trees.restore_key(part, leaves[index].dtype)
    return results
