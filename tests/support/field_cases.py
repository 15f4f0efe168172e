"""Calls on blocks, beside what they mean for the whole array, and the comparison of the two."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from ranks_data import assert_same

import rankwise as rw


def random_array(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape)
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * rng.normal(size=shape)
    return (100 * values if np.issubdtype(dtype, np.integer) else values).astype(dtype)


def cells_of(grid, shape, rank):
    """A rank's block by `np.array_split`, with a slice for each axis of the grid."""
    found = []
    coords = np.unravel_index(rank, grid.shape)
    for length, parts, coord in zip(shape, grid.shape, coords, strict=False):
        sizes = [len(part) for part in np.array_split(np.arange(length), parts)]
        found.append(slice(sum(sizes[:coord]), sum(sizes[: coord + 1])))
    return tuple(found)


def random_grid(rng, axes, comm, periodic=False):
    shape, left = [], comm.size
    for _ in range(axes - 1):
        shape.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
        left //= shape[-1]
    return rw.Grid(rng.permutation([*shape, left]), periodic, comm=comm)


def transformed(f, x, w):
    """`f` maps a block to one of its shape. The same code applies to the whole array."""

    def loss(f):
        return lambda x: jnp.sum(w * jnp.sin(f(x * x + x)))

    def looped(x):
        return lax.scan(jax.checkpoint(lambda c, _: (jnp.sin(f(c)), None)), x, length=2)[0]

    def over_last(f):
        return jax.vmap(f, in_axes=-1, out_axes=-1)

    both = jnp.stack([x, w], axis=-1)
    return {
        "jvp": lambda: jax.jvp(f, (x,), (w,)),
        "vmap": lambda: over_last(f)(both),
        "jacrev": lambda: over_last(jax.vjp(f, x)[1])(both),
        "grad of scan of checkpoint": lambda: jax.grad(loss(looped))(x),
        "grad of grad": lambda: jax.grad(loss(jax.grad(loss(f))))(x),
        "jvp of grad": lambda: jax.jvp(jax.grad(loss(f)), (x,), (w,)),
        "vmap of grad": lambda: over_last(jax.grad(loss(f)))(both),
        "grad of vmap": lambda: jax.grad(lambda b: jnp.sum(jnp.sin(over_last(f)(b))))(both),
    }


def compare_transformed(call, meaning, shape, cells, names=None, tolerance=2e-4):
    """Compares `call` on this rank's `cells` with `meaning` on the whole, each in one program."""

    def program(f):
        def run(x, w):
            found = transformed(f, x, w)
            return {name: found[name]() for name in names or found}

        return run

    x, w = (0.3 * random_array(shape, seed=seed) for seed in (1, 2))
    actual = rw.jit(program(call))(x[cells], w[cells])
    expected = jax.device_get(jax.jit(program(meaning))(x, w))
    assert_same(actual, jax.tree.map(lambda whole: whole[cells], expected), tolerance)


def check_halos(grid, lengths, widths, axes, boundaries):
    """`halo_exchange` against `np.pad`, and `halo_accumulate` against the transpose of its matrix.

    The arrays have one axis more than the grid, and `axes` are those that the grid splits.
    """
    comm, ndim = grid.comm, len(lengths)
    numbers = np.arange(np.prod(lengths) * 2).reshape(*lengths, 2)

    def padded(whole, rank, fills, untouched):
        """A rank's block with its halo. `untouched` marks the cells that nothing fills."""
        kept = np.zeros(whole.shape, bool)
        for axis, (width, wraps, fill) in enumerate(zip(widths, grid.periodic, fills, strict=True)):
            pad = [(width, width) if other == axis else (0, 0) for other in range(ndim + 1)]
            if wraps or isinstance(fill, str):
                whole, kept = (np.pad(x, pad, "wrap" if wraps else fill) for x in (whole, kept))
            else:
                whole = np.pad(whole, pad, constant_values=fill or 0)
                beyond = {"constant_values": True} if fill is None else {"mode": "edge"}
                kept = np.pad(kept, pad, **beyond)
        cells = zip(cells_of(grid, lengths, rank), widths, strict=True)
        return np.where(kept, untouched, whole)[
            tuple(slice(s.start, s.stop + 2 * w) for s, w in cells)
        ]

    def placed(block):
        return np.moveaxis(block, range(ndim), axes)

    inner = tuple(slice(width, -width or None) for width in widths)
    fields = [random_array(numbers.shape), random_array(numbers.shape, np.int32)]
    filled = [padded(whole, comm.rank, boundaries, -5).astype(whole.dtype) for whole in fields]
    bare = [np.full_like(block, -5) for block in filled]
    for empty, block in zip(bare, filled, strict=True):
        empty[inner] = block[inner]

    mirrored = [padded(numbers, rank, [None] * ndim, -1) for rank in range(comm.size)]
    spilled = [random_array(cells.shape, np.int32, rank) for rank, cells in enumerate(mirrored)]
    totals = np.zeros(numbers.size + 1, np.int32)
    for cells, values in zip(mirrored, spilled, strict=True):
        np.add.at(totals, cells, values)
    summed = np.where(mirrored[comm.rank] < 0, spilled[comm.rank], 0)
    summed[inner] = totals[mirrored[comm.rank][inner]]

    actual = jax.jit(
        lambda u, v: (
            rw.halo_exchange(u, grid, widths, axes=axes, boundary=boundaries),
            rw.halo_accumulate(v, grid, widths, axes=axes),
        )
    )(list(map(placed, bare)), placed(spilled[comm.rank]))
    assert_same(actual, (list(map(placed, filled)), placed(summed)))
