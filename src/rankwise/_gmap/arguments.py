"""The arguments of a mapped function: their axes, and which of them are traced."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

Axes = tuple[int | None, ...]


def check_axes(axes: Any, what: str) -> None:
    if any(type(leaf) is not int for leaf in jax.tree.leaves(axes)):
        raise TypeError(
            f"rankwise: {what} is {axes!r}. It has to be an int, None, or a pytree of those."
        )


def axes_by_leaf(axes: Any, tree: Any, what: str) -> Axes:
    """The entry of `axes`, a prefix of `tree`, for each leaf."""
    found: list[int | None] = []

    def extend(axis: int | None, subtree: Any) -> None:
        found.extend([axis] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(extend, axes, tree, is_leaf=lambda axis: axis is None)
    except ValueError:
        raise ValueError(
            f"rankwise: {what}={axes!r} does not match {jax.tree.structure(tree)}. "
            "Give one axis for all, or a pytree that is a prefix of that one."
        ) from None
    return tuple(found)


def position(axis: int, ndim: int, what: str) -> int:
    """`axis`, counted from the front of an array with `ndim` dimensions."""
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"rankwise: {what} has {ndim} dimensions, so it has no axis {axis} to map. "
            "Choose an axis that it has, or None."
        )
    return axis % ndim


@dataclass(frozen=True)
class _Fixed:
    """A leaf that the function gets as it is. Equal keys share a compiled program."""

    key: object
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_Fixed":
        try:
            if isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
                array = np.asarray(value)
                return cls((type(value), array.dtype, array.shape, array.tobytes()), value)
            hash(value)
        except TypeError:
            return cls(object(), value)
        return cls((type(value), value), value)


@dataclass(frozen=True)
class Signature:
    """All of a call's arguments except the traced leaves."""

    structure: Any
    axes: Axes  # of the traced leaves
    fixed: tuple[_Fixed | None, ...]  # by leaf
    rows: int

    def rebuild(self, traced: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = iter(traced)
        return self.structure.unflatten([next(rest) if f is None else f.value for f in self.fixed])


class Arguments:
    """The arguments of one call. As under `vmap`, keywords are mapped along axis 0."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any) -> None:
        paths, self.structure = jax.tree.flatten_with_path((args, kwargs))
        self.leaves = [leaf for _, leaf in paths]
        axes = axes_by_leaf(in_axes, args, "in_axes")
        self.axes = list(axes) + [0] * (len(paths) - len(axes))
        sizes = {}
        for index, ((path, leaf), axis) in enumerate(zip(paths, self.axes, strict=True)):
            if axis is not None:
                name = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
                shape = np.shape(leaf)
                self.axes[index] = position(axis, len(shape), name)
                sizes[name] = shape[axis]
        if not sizes:
            raise ValueError(
                f"rankwise: with in_axes={in_axes!r} no argument is mapped, so there is no batch. "
                "Map at least one array."
            )
        self.rows, *others = dict.fromkeys(sizes.values())
        if others:
            listed = ", ".join(f"{size} in {name}" for name, size in sizes.items())
            raise ValueError(
                f"rankwise: the mapped axes differ in size: {listed}. Make them equal, or set "
                "in_axes to None for an argument that all rows share."
            )

    def split(self, fix_known: bool) -> tuple[Signature, list[Any]]:
        """The signature and the traced leaves.

        Unmapped arrays and floats are traced, so that a new value compiles nothing, unless
        `fix_known` asks to pass on those whose values are known.
        """

        def is_traced(leaf: Any, axis: int | None) -> bool:
            if axis is not None or isinstance(leaf, jax.core.Tracer):
                return True
            numeric = isinstance(leaf, np.ndarray | np.inexact) and leaf.dtype.kind not in "OSU"
            return not fix_known and (numeric or isinstance(leaf, jax.Array | float | complex))

        pairs = list(zip(self.leaves, self.axes, strict=True))
        fixed = tuple(None if is_traced(*pair) else _Fixed.of(pair[0]) for pair in pairs)
        traced = [pair for pair, entry in zip(pairs, fixed, strict=True) if entry is None]
        signature = Signature(self.structure, tuple(axis for _, axis in traced), fixed, self.rows)
        return signature, [leaf for leaf, _ in traced]
