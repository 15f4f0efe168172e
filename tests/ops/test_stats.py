"""rw.random and rw.stats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ranks_data import assert_same, everyones

import rankwise as rw

pytestmark = pytest.mark.ranks(3)


@pytest.mark.ranks(2)
def test_keys():
    r = rw.rank()
    assert_same(rw.random.key(r, root=1), jax.random.key(1))
    assert_same(rw.random.key(jax.random.PRNGKey(r)), jax.random.PRNGKey(0))
    assert_same(jax.jit(rw.random.key)(r), jax.random.key(0))
    for make in (jax.random.key, jax.random.PRNGKey):
        assert_same(rw.random.split(make(r), root=1), jax.random.split(make(1), 2)[r])

    fresh = [np.asarray(rw.allgather(jax.random.key_data(rw.random.key()))) for _ in range(2)]
    assert (fresh[0] == fresh[0][0]).all() and (fresh[0] != fresh[1]).any()
    with pytest.raises(ValueError, match="seed=None"):
        jax.jit(rw.random.key)()


def share(whole):
    return np.split(whole, [4, 4])[rw.rank()]  # Rank 1 has no rows.


@pytest.mark.parametrize(
    ("axis", "keepdims", "dtypes"),
    [
        (None, False, [np.float32, np.int8]),
        (0, True, [np.complex64]),
        ((-1, 0), False, [np.float32, np.bool_]),
    ],
)
def test_statistics_of_unequal_shares(axis, keepdims, dtypes):
    """The values are NumPy's, and the dtypes those of `jax.numpy`."""
    whole = [everyones((7, 3, 2), dtype)[0] for dtype in dtypes]

    def statistics(module, x):
        options = {"axis": axis, "keepdims": keepdims}
        return [
            module.sum(x, **options),
            module.mean(x, **options),
            module.var(x, **options),
            module.std(x, ddof=1, **options),
        ]

    def expected(x):
        types = jax.eval_shape(lambda x: statistics(jnp, x), x)
        return jax.tree.map(lambda y, like: y.astype(like.dtype), statistics(np, x), types)

    actual = jax.jit(lambda xs: statistics(rw.stats, xs))(list(map(share, whole)))
    assert_same(list(map(list, zip(*actual, strict=True))), list(map(expected, whole)), 1e-5)


def test_variance_far_from_zero_and_in_half_precision():
    whole = everyones((5000,))[0] + np.float32(1e6)
    calls = jax.jit(lambda x, half: (rw.stats.var(x), rw.stats.mean(half)))
    variance, mean = calls(share(whole), np.full(30_000, 3, np.float16))
    assert float(variance) == pytest.approx(whole.astype(np.float64).var(), rel=1e-5)
    assert_same(mean, np.float16(3))


def test_gradient_of_the_variance():
    whole = everyones((7,))[0]
    actual = jax.jit(rw.grad(rw.stats.var, local=True))(share(whole))
    assert_same(actual, share(2 * (whole - whole.mean()) / 7), 1e-5)
