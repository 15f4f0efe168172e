"""rw.random and rw.stats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ranks_data import assert_same, everyones

import rankwise as rw

pytestmark = pytest.mark.ranks(3)


def test_keys():
    r = rw.rank()
    assert_same(rw.random.key(r, root=2), jax.random.key(2))
    assert_same(rw.random.key(jax.random.PRNGKey(r)), jax.random.PRNGKey(0))
    assert_same(jax.jit(rw.random.key)(r), jax.random.key(0))
    for make in (jax.random.key, jax.random.PRNGKey):
        assert_same(rw.random.split(make(r), root=1), jax.random.split(make(1), 3)[r])

    fresh = [np.asarray(rw.allgather(jax.random.key_data(rw.random.key()))) for _ in range(2)]
    assert (fresh[0] == fresh[0][0]).all() and (fresh[0] != fresh[1]).any()
    with pytest.raises(ValueError, match="seed=None"):
        jax.jit(rw.random.key)()


def share(whole):
    return np.split(whole, [4, 4])[rw.rank()]  # Rank 1 has no rows.


@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (0, True), ((-1, 0), False)])
def test_statistics_of_unequal_shares(axis, keepdims):
    dtypes = [np.float32, np.complex64, np.int8, np.bool_]
    whole = [everyones((7, 3, 2), dtype)[0] for dtype in dtypes]

    def statistics(module, x):
        options = {"axis": axis, "keepdims": keepdims}
        return [
            module.sum(x, **options),
            module.mean(x, **options),
            module.var(x, **options),
            module.std(x, ddof=1, **options),
        ]

    actual = jax.jit(lambda xs: statistics(rw.stats, xs))(list(map(share, whole)))
    expected = jax.jit(lambda xs: [statistics(jnp, x) for x in xs])(whole)
    assert_same(actual, [list(column) for column in zip(*expected, strict=True)], 1e-5)


def test_variance_far_from_zero_and_in_half_precision():
    whole = everyones((5000,))[0] + np.float32(1e6)
    assert rw.stats.var(share(whole)) == pytest.approx(whole.astype(np.float64).var(), rel=1e-5)
    assert_same(rw.stats.mean(jnp.full(30_000, 3, jnp.float16)), np.float16(3))


def test_gradient_of_the_variance():
    whole = everyones((7,))[0]
    actual = rw.grad(rw.stats.var, local=True)(share(whole))
    assert_same(actual, share(np.asarray(jax.grad(jnp.var)(whole))), 1e-5)
