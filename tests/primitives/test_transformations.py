"""Every call under every transformation.

Each transformation is written so that it applies both to a call on one rank's arrays and to the
call's meaning on all ranks' arrays. Row `rank` of the second has to equal the first.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from call_table import TABLE
from jax import lax
from jobs import TRANSPORTS
from ranks_data import assert_same, everyones, own

import rankwise as rw


def loss(f, w):
    return lambda x: jnp.sum(w * jnp.sin(f(x * x + x)))


def looped(f):
    return lambda x: lax.scan(lambda c, _: (jnp.sin(f(c)), None), x, length=2)[0]


def invariant(f):
    """The call's operand does not change from one iteration to the next."""
    return lambda x: lax.scan(lambda c, _: (jnp.sin(c) * f(x), None), x, length=2)[0]


def branched(f, w):
    return lambda x: lax.cond(jnp.isfinite(w).all(), f, jnp.cos, x)


def while_loop(f):
    return lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]


def over_last(f):
    return jax.vmap(f, in_axes=-1, out_axes=-1)


def first_order(f, x, w):
    both = jnp.stack([x, w], axis=-1)
    return {
        "jit": f(x),
        "vmap": over_last(f)(both),
        "jvp": jax.jvp(f, (x,), (w,)),
        "vjp": jax.vjp(f, x)[1](w),
        "grad of checkpoint": jax.grad(jax.checkpoint(loss(f, w)))(x),
        "grad of scan": jax.grad(loss(looped(f), w))(x),
        "jvp of while_loop": jax.jvp(while_loop(f), (x,), (w,)),
        "grad of cond": jax.grad(loss(branched(f, w), w))(x),
        "jacrev": over_last(jax.vjp(f, x)[1])(both),
        "jvp of grad": jax.jvp(jax.grad(loss(f, w)), (x,), (w,)),
    }


def composed(f, x, w):
    both = jnp.stack([x, w], axis=-1)
    return {
        "vmap of vmap": over_last(over_last(f))(jnp.stack([both, 2 * both], axis=-1)),
        "grad of vmap": jax.grad(loss(over_last(f), both))(both),
        "vmap of grad": over_last(jax.grad(loss(f, w)))(both),
        "jacfwd": over_last(lambda t: jax.jvp(f, (x,), (t,))[1])(both),
        "linearize": jax.linearize(f, x)[1](w),
        "grad of jit": jax.grad(loss(jax.jit(f), w))(x),
        "grad of rw.jit": jax.grad(loss(rw.jit(f), w))(x),
        "grad of an invariant scan": jax.grad(loss(invariant(f), w))(x),
        "grad of checkpoint of scan": jax.grad(jax.checkpoint(loss(invariant(f), w)))(x),
        "grad of scan of checkpoint": jax.grad(loss(looped(jax.checkpoint(f)), w))(x),
        "grad of grad": jax.grad(loss(jax.grad(loss(f, w)), w))(x),
        "grad of jvp": jax.grad(loss(lambda x: jax.jvp(f, (x,), (x,))[1], w))(x),
        "hessian": over_last(lambda t: jax.jvp(jax.grad(loss(f, w)), (x,), (t,))[1])(both),
        "vmap of a batched cond": over_last(lambda x: branched(f, x)(x))(both),
        "unused result": jax.grad(lambda x: (f(x), jnp.sum(x * x))[1])(x),
    }


def inputs():
    return tuple(0.5 * everyones((rw.size(), 2), seed=seed) for seed in (1, 2))


def compare(transformed, name, compile=jax.jit):
    row, (xs, ws) = TABLE[name], inputs()
    actual = compile(lambda x, w: transformed(row.call, x, w))(*own((xs, ws)))
    expected = jax.jit(lambda x, w: transformed(row.meaning, x, w))(xs, ws)
    assert_same(actual, own(jax.device_get(expected)), 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TABLE)
def test_transformations(name):
    compare(first_order, name)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TABLE)
def test_compositions(name):
    compare(composed, name, rw.jit)


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", TABLE)
def test_eager(name):
    def eager(f, x, w):
        y, pullback = jax.vjp(f, x)
        return y, pullback(w), f(x)

    compare(eager, name, lambda f: f)


@pytest.mark.ranks(3, env=TRANSPORTS)
def test_adjoint_identity():
    """Summed over ranks, <f(x), w> = <x, f'(w)>, and the transpose of f' is f."""
    x, w = own(inputs())
    rows = {
        name: row.call
        for name, row in TABLE.items()
        if row.linear and name != "send and recv of a pytree"
    }

    @jax.jit
    def products(x, w):
        found = {}
        for name, f in rows.items():
            transpose = lambda ct: jax.linear_transpose(f, x)(ct)[0]  # noqa: E731
            y = f(x)
            # A transposed send has no operand, so JAX cannot see that it is linear in w.
            again = (
                y
                if name in ("pipeline", "isend and irecv")
                else jax.linear_transpose(transpose, w)(x)[0]
            )
            found[name] = jnp.stack([jnp.vdot(y, w), jnp.vdot(x, transpose(w)), jnp.vdot(again, w)])
        return found

    local = jax.device_get(products(x, w))
    rw.flush()
    for name, values in local.items():
        forward, backward, twice = rw.world().mpi.allreduce(values)
        np.testing.assert_allclose([backward, twice], forward, rtol=1e-4, err_msg=name)


@pytest.mark.ranks(1, 3, env={"RANKWISE_SHM": "0"})
def test_every_call_and_its_derivative_through_mpi():
    def all_of(side):
        return jax.jit(
            lambda x, w: {
                name: (row[side](x), jax.vjp(row[side], x)[1](w)) for name, row in TABLE.items()
            }
        )

    assert_same(all_of(0)(*own(inputs())), own(jax.device_get(all_of(1)(*inputs()))), 1e-5)
