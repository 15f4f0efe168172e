"""No mean and no conversion wraps where NumPy's would not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ranks_data import assert_same, everyones, own

import rankwise as rw
from rankwise._ops import reductions

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def extremes(dtype):
    """For each of two ranks: both limits, a sum that cancels, and a random value."""
    limits = np.iinfo(dtype)
    rows = [[limits.max, limits.min, limits.max, 0], [limits.max, limits.min, limits.min, 0]]
    rows = np.array(rows, dtype)
    rows[:, 3] = everyones((), dtype)
    return rows


def exact_mean(rows):
    real = np.float64 if rows.dtype.itemsize == 8 else np.float32
    return (rows.astype(object).sum(0) / len(rows)).astype(real)


@pytest.mark.ranks(2)
def test_the_mean_of_integers_is_exact_to_the_last_place():
    without_x64 = jax.jit(lambda x: rw.allreduce(x, "mean"))((np.uint8(200), np.int32(2e9)))
    assert jax.device_get(without_x64) == (200, 2e9)
    rows, r = [extremes(dtype) for dtype in INTEGERS], rw.rank()

    def means(x):
        return {
            "allreduce": rw.allreduce(x, "mean"),
            "iallreduce": rw.wait(rw.iallreduce(x, "mean")),
            "reduce": rw.reduce(x, "mean"),
            "prefix": rw.prefix(x, "mean"),
            "reduce_scatter": rw.reduce_scatter(x, "mean", tiled=True),
        }

    with jax.enable_x64():
        actual = jax.device_get(jax.jit(means)(own(rows)))
    whole = list(map(exact_mean, rows))
    expected = {
        "allreduce": whole,
        "iallreduce": whole,
        "reduce": [mean * (r == 0) for mean in whole],
        "prefix": [exact_mean(leaf[: r + 1]) for leaf in rows],
        "reduce_scatter": [mean[2 * r :][:2] for mean in whole],
    }
    for name, leaves in expected.items():
        for got, wanted in zip(actual[name], leaves, strict=True):
            rtol = np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(got, wanted, rtol, strict=True, err_msg=name)


@pytest.mark.ranks(2)
def test_the_statistics_of_large_integers():
    rows = [np.array([[200, 250], [255, 100]], np.uint8), np.int32([[2e9, 1e9], [2e9, 2e9]])]
    calls = jax.jit(lambda x: (rw.stats.mean(x), rw.stats.var(x), rw.stats.sum(x[0])))
    means, variances = ([np.float32(f(leaf)) for leaf in rows] for f in (np.mean, np.var))
    assert_same(calls(own(rows)), (means, variances, np.uint32(805)), 1e-6)


@pytest.mark.parametrize("size", [2**15, 2**15 + 1, 2**20])
def test_the_mean_over_very_many_ranks(size):
    """With NumPy's wrapping product in place of the core's sum of equal operands."""
    mean = reductions.resolve("mean")
    for x in (np.uint16([65535]), np.int32([2**31 - 1, -1, -(2**31)])):
        operand = np.asarray(mean.prepare(jnp.asarray(x), size))
        total = jnp.asarray(operand * operand.dtype.type(size))
        np.testing.assert_allclose(mean.finish(total, x.dtype, size), x, 1e-6)


@pytest.mark.parametrize(
    "big", [2**40 + 5, np.int64(2**40 + 5), np.array([0, -(2**31) - 1]), np.uint64(2**32)], ids=repr
)
def test_an_integer_that_jax_cannot_hold_is_refused(big):
    rows = np.atleast_1d(big)
    for call in (
        lambda: rw.allreduce({"n": big}, "max"),
        lambda: rw.iallreduce(big),
        lambda: rw.prefix(big),
        lambda: rw.bcast(big),
        lambda: rw.scatterv(rows, [len(rows)]),
        lambda: rw.send(big, 0),
        lambda: rw.stats.sum(rows),
        lambda: rw.alltoallv(np.ones(1), rows[-1:], capacity=1),
    ):
        with pytest.raises(TypeError, match=rf"holds {rows[-1]}, .* u?int32\..*JAX_ENABLE_X64=1"):
            call()


@pytest.mark.ranks(2)
def test_integers_that_fit_and_placeholders_are_accepted():
    limits, junk, r = np.int64([-(2**31), 2**31 - 1]), np.full(2, 2**50), rw.rank()
    assert rw.bcast(junk if r else limits).tolist() == limits.tolist()
    assert rw.scatter(junk if r else limits) == limits[r]
    assert rw.sendrecv(limits, like=junk, dest=1 - r, source=1 - r).tolist() == limits.tolist()
    with jax.enable_x64():
        assert rw.allreduce(np.int64(2**40 + 5), "max") == 2**40 + 5
