"""Data that differs from rank to rank and from element to element, and is known on every rank."""

import jax
import jax.numpy as jnp
import numpy as np

import rankwise as rw

# On one core a rank runs its programs in the calling thread. With this, they run behind its back.
ASYNCHRONOUS = {"PJRT_NPROC": "4"}


def everyones(shape, dtype=np.float32, seed=0):
    """An array with a row for each rank."""
    rng, full = np.random.default_rng(seed), (rw.size(), *shape)
    if dtype == np.bool_:
        return rng.random(full) < 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        wide = np.int64 if limits.min < 0 else np.uint64
        return rng.integers(limits.min, limits.max, full, wide, endpoint=True).astype(dtype)
    values = rng.normal(size=full)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.normal(size=full)
    return values.astype(dtype)


def own(tree):
    return jax.tree.map(lambda rows: rows[rw.rank()], tree)


def central_differences(f, xs, step=1e-4):
    """The gradient of a NumPy function, taken in float64."""
    nudges = step * np.eye(xs.size).reshape(-1, *xs.shape)
    slopes = [(f(xs + nudge) - f(xs - nudge)) / (2 * step) for nudge in nudges]
    return np.reshape(slopes, xs.shape).astype(xs.dtype)


def assert_same(actual, expected, tolerance=0.0):
    """Compares pytrees in structure, shape, dtype and value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        where = jax.tree_util.keystr(path)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), where
        if jnp.issubdtype(got.dtype, jax.dtypes.prng_key):
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        got, wanted = np.asarray(got), np.asarray(wanted)
        if jnp.issubdtype(got.dtype, jnp.inexact):
            got, wanted = got.astype(np.complex128), wanted.astype(np.complex128)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale, err_msg=where)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=where)
