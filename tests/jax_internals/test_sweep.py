"""Each of JAX's public functions gives the same beside a call, and under `gmap` as under `vmap`."""

import jax
import numpy as np
import public_functions
import pytest
from ranks_data import assert_same

import rankwise as rw

pytestmark = [pytest.mark.slow, pytest.mark.sweep, pytest.mark.ranks(2, timeout=900)]
AT_ONCE = 24


def compare(functions, xs, alone):
    def each(x):
        return {name: function(x) for name, function in functions.items()}

    @jax.jit
    def plain(xs):
        return each(xs[0]), jax.vmap(each)(xs)

    @rw.jit
    def ours(xs):
        mapped = rw.gmap(each, [("sequential", 2), ("vectorized", None)], axis_name="i")
        return each(rw.allreduce(xs[0], comm=alone)), mapped(xs)

    assert_same(ours(xs), plain(xs), 1e-4)


def failures(functions, *args):
    """All at once, or one by one if that fails."""
    try:
        compare(functions, *args)
    except Exception as error:
        if len(functions) == 1:
            return [f"{next(iter(functions))}: {error!r:.300}"]
        alone = [found for item in functions.items() for found in failures(dict([item]), *args)]
        return alone or [f"together, {list(functions)}: {error!r:.300}"]
    return []


def test_public_functions():
    """The ranks share the functions out, so each calls on a communicator of its own."""
    alone = rw.world().split(rw.rank())
    xs = np.random.default_rng(0).uniform(0.1, 0.9, (4, 3, 3)).astype(np.float32)
    forms = {
        name: form
        for name in public_functions.names()[rw.rank() :: rw.size()]
        if (form := public_functions.of_one_matrix(name))
    }
    names, wrong = list(forms), []
    for start in range(0, len(names), AT_ONCE):
        wrong += failures({name: forms[name] for name in names[start : start + AT_ONCE]}, xs, alone)
    alone.free()
    total = rw.allreduce(len(names))
    print(f"{total} functions", *wrong, sep="\n")
    assert not wrong
    assert total > 600
