"""JAX's public array functions, each with the first of some ways to call it that JAX accepts."""

import importlib
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np

MODULES = ["numpy", "numpy.linalg", "numpy.fft", "lax", "lax.linalg", "random"]
MODULES += [f"scipy.{name}" for name in ("special", "linalg", "signal", "fft", "integrate")]
MODULES += [
    f"scipy.stats.{name}"
    for name, value in vars(jax.scipy.stats).items()
    if inspect.ismodule(value)
]
MODULES += ["scipy.stats"]

# Their results are unspecified, or they are not functions of arrays.
LEFT_OUT = {
    "empty",
    "empty_like",
    "rng_uniform",
    "set_printoptions",
    "printoptions",
    "save",
    "savez",
}


def _key(x):
    return jax.random.key((1000 * x[0, 0]).astype(int))


def _int(x):
    return (7 * x).astype(int) % 3


def _definite(x):
    return x @ x.T + jnp.eye(3)


# `x` is a 3 by 3 matrix with entries between 0 and 1.
ARGUMENTS = [
    lambda x: (_definite(x) / 4,),
    lambda x: (x[0],),
    lambda x: (_definite(x), x.T),
    lambda x: (x[0], x[1]),
    lambda x: (x[0], x[1], x[2]),
    lambda x: (x[0], x[1], x[2], x[0] / 2),
    lambda x: (_int(x),),
    lambda x: (_int(x), _int(x.T)),
    lambda x: (x, _int(x[0])),
    lambda x: (x, 1),
    lambda x: (x, (1,)),
    lambda x: (x, 0, 1),
    lambda x: (x > 0.5, x, x.T),
    lambda x: (x + 1j * x.T,),
    lambda x: ("ij,jk", x, x),
    lambda x: ([x, x.T], 0),
    lambda x: (_key(x),),
    lambda x: (_key(x), 1 + x[0]),
    lambda x: (_key(x), 1 + x[0], 2 + x[1]),
    lambda x: (_key(x), 3),
    lambda x: (_key(x), (2,), 0, 9),
]


def _as_numbers(result):
    leaves = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
    is_key = lambda leaf: jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves]


def _callable_form(function, ways):
    for arguments in ways:

        def call(x, arguments=arguments):
            return _as_numbers(function(*arguments(x)))

        try:
            with warnings.catch_warnings(action="error"):
                xs = np.zeros((3, 3, 3), np.float32)
                if jax.jit(call).lower(xs[0]).out_info and jax.eval_shape(jax.vmap(call), xs):
                    return call
        except Exception:
            continue
    return None


def names():
    """Every public function once, however many names it has."""
    found = {}
    for path in MODULES:
        for name, value in sorted(vars(importlib.import_module(f"jax.{path}")).items()):
            is_function = callable(value) and not inspect.isclass(value)
            if is_function and not name.startswith("_") and name not in LEFT_OUT:
                found.setdefault(id(value), f"{path}.{name}")
    return list(found.values())


def of_one_matrix(name):
    """The function as one of a matrix, or `None` if none of the ways suits it."""
    path, _, last = name.rpartition(".")
    ways = ARGUMENTS[-5:] if path == "random" else ARGUMENTS[:-5]
    return _callable_form(getattr(importlib.import_module(f"jax.{path}"), last), ways)
