"""The transformations that every call is tested under, and their comparison with its meaning.

Each is written so that it applies both to a call on one rank's arrays and to the call's meaning on
all ranks' arrays. Row `rank` of the second has to equal the first.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from call_table import TABLE
from jax import lax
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


def custom_rules(f, x, w):
    """`f` inside functions with rules of their own, which call it too."""
    forwards, backwards = jax.custom_jvp(lambda x: f(x)), jax.custom_vjp(lambda x: f(x))
    forwards.defjvp(lambda xs, dots: (f(*xs), f(xs[0] * xs[0]) * dots[0]))
    backwards.defvjp(lambda x: (f(x), x), lambda x, ct: (f(ct * x),))
    return {
        "custom_jvp": jax.jvp(jax.jit(forwards), (x,), (w,)),
        "custom_vjp": jax.value_and_grad(jax.checkpoint(loss(backwards, w)))(x)[1],
        "unused": (forwards(x), backwards(x), x)[2],
    }


def inputs():
    return tuple(0.5 * everyones((rw.size(), 2), seed=seed) for seed in (1, 2))


@functools.cache
def _for_any_matrix(transformed):
    def run(matrix, xs, ws):
        return transformed(lambda xs: (matrix @ xs.ravel()).reshape(xs.shape), xs, ws)

    return jax.jit(run)


@functools.cache
def expected(transformed, name):
    """This rank's part of the transformed meaning. All linear ones share a compiled program."""
    row, (xs, ws) = TABLE[name], inputs()
    if not row.linear:
        found = jax.jit(lambda x, w: transformed(row.meaning, x, w))(xs, ws)
    else:
        basis = np.eye(xs.size, dtype=xs.dtype).reshape(xs.size, *xs.shape)
        matrix = np.reshape(jax.jit(jax.vmap(row.meaning))(basis), (xs.size, xs.size)).T
        found = _for_any_matrix(transformed)(matrix, xs, ws)
    return own(jax.device_get(found))


def compare(transformed, name, compile=jax.jit):
    actual = compile(lambda x, w: transformed(TABLE[name].call, x, w))(*own(inputs()))
    assert_same(actual, expected(transformed, name), 1e-4)
