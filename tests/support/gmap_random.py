"""Seeded random functions and schedules."""

import random

import gmap_cases
import jax
import jax.numpy as jnp
from gmap_cases import check, normal, ring
from jax import lax

# Each takes two vectors of length 3, mapped or not, and gives a third.
OPERATIONS = [
    lambda a, b: jnp.sin(a) * b,
    lambda a, b: jax.nn.softplus(a) - b,
    lambda a, b: jnp.cos(jnp.outer(a, jnp.arange(30.0) / 30) - lax.pmean(b[0], "i")).mean(1),
    lambda a, b: a[jnp.argsort(b + jnp.arange(3.0))] + jnp.cumsum(b),
    lambda a, b: lax.pmean(a, "i"),
    lambda a, b: a - lax.psum(jnp.tanh(b), "i") / 4,
    lambda a, b: a * lax.pmax(lax.stop_gradient(b), "i") + lax.pmin(lax.stop_gradient(a), "i"),
    lambda a, b: a + b * lax.axis_index("i") / lax.axis_size("i"),
    lambda a, b: lax.ppermute(a, "i", ring(lax.axis_size("i"), 2)),
    lambda a, b: lax.all_gather(a, "i")[-1] * b,
    lambda a, b: lax.psum_scatter(jnp.sin(lax.all_gather(a, "i") * b), "i"),
    lambda a, b: gmap_cases.mix_tangents(a) + b,
    lambda a, b: gmap_cases.sum_forwards(a) / 4,
]


def _scan(f, _):
    def run(a, b):
        carry, ys = lax.scan(lambda c, y: (f(c, b * y), c[0]), a, b)
        return carry + ys

    return run


# Each makes one such function out of two.
WRAPPERS = [
    _scan,
    lambda f, g: lambda a, b: lax.cond(b[0] > 0.1234, f, g, a, b),
    lambda f, _: jax.jit(f),
    lambda f, _: jax.checkpoint(f),
]


def random_function(rng, depth, length):
    steps = []
    for count in range(2, 2 + length):
        if depth and rng.random() < 0.35:
            parts = [random_function(rng, depth - 1, 2) for _ in range(2)]
            operation = rng.choice(WRAPPERS)(*parts)
        else:
            operation = rng.choice(OPERATIONS)
        steps.append((operation, rng.sample([count - 1, rng.randrange(count - 1)], 2)))

    def f(*values):
        values = list(values)
        for operation, (first, second) in steps:
            values.append(jnp.tanh(operation(values[first], values[second])))
        return values[-1] + values[-2]

    return f


def random_schedule(rng, devices, distributed):
    loops = [["sequential", rng.randint(1, 3)] for _ in range(rng.randint(1, 2))]
    if devices > 1:
        loops.append(["parallel", rng.randint(2, devices)])
    rest = rng.choice([loop for loop in loops if loop[0] == "sequential"])
    if distributed:
        loops.append(["distributed", None])
    rng.shuffle(loops)
    if rng.random() < 0.7:
        loops.append(["vectorized", rng.randint(1, 3)])
        rest = rng.choice([rest, rest, loops[-1]])
    rest[1] = None
    return [tuple(loop) for loop in loops]


def check_random(seed, distributed=False):
    """The values and gradients of a random function on a random schedule are those of `vmap`."""
    rng = random.Random(seed)
    f = random_function(rng, depth=2, length=4)
    schedule = random_schedule(rng, jax.local_device_count(), distributed)
    args = normal(3, seed=seed), normal(3, rng.randint(1, 13), seed=seed + 1)
    check(f, schedule, *args, in_axes=(None, 1), out_axes=rng.choice([0, -1]))
