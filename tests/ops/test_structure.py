"""The structure of a pytree is part of a collective call."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jobs import TRANSPORTS

import rankwise as rw
from rankwise._ops.structure import structure_of

Failure = jax.errors.JaxRuntimeError
Point = collections.namedtuple("Point", "x y")
Swapped = collections.namedtuple("Swapped", "y x")

COLLECTIVES = {
    "allreduce": rw.allreduce,
    "bcast": rw.bcast,
    "reduce": rw.reduce,
    "prefix": rw.prefix,
    "allgather": rw.allgather,
    "reduce_scatter": rw.reduce_scatter,
    "alltoall": rw.alltoall,
    "gather": rw.gather,
    "scatter": rw.scatter,
    "shift": rw.shift,
    "allgatherv": lambda x: rw.allgatherv(x, [2, 2]),
    "gatherv": lambda x: rw.gatherv(x, [2, 2]),
    "scatterv": lambda x: rw.scatterv(x, [1, 1]),
    "alltoallv": lambda x: rw.alltoallv(x, [1, 1], capacity=2),
    "sum": rw.stats.sum,
    "mean": rw.stats.mean,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: object
    owner: object = dataclasses.field(metadata={"static": True})


def report(call, *trees):
    """The error of a call to which each rank passes its own tree."""
    with pytest.raises(Failure, match="the ranks disagree") as caught:
        jax.block_until_ready(call(trees[rw.rank()]))
        rw.flush()
    return str(caught.value)


def test_keys_and_their_order_count_but_not_the_containers():
    alike = [
        [1, np.ones(3)],
        [[1, 2], (1, 2)],
        [[], ()],
        [[1], (1,)],
        [None],
        [(1, None)],
        [(None, 1)],
        [((1,), 2)],
        [{"x": 1, "y": 2}, {"y": 2, np.str_("x"): 1}, Point(1, 2)],
        [Swapped(1, 2), collections.OrderedDict(y=1, x=2)],
        [{"x": 1, "y": 2, "z": {}}],
        [{"x": 1, "*": 2}],
        [{object(): 1}, {object(): 1}],
        [Layer(1, 0), Layer(1, 1), Layer(1, np.ones(2)), Layer(1, np.ones(2)), {"weights": 1}],
    ]
    texts = [set(map(structure_of, trees)) for trees in alike]
    assert all(len(group) == 1 for group in texts), texts
    assert len(set.union(*texts)) == len(alike)


@pytest.mark.ranks(2, env=TRANSPORTS)
def test_other_keys_are_an_error_that_shows_both_trees():
    text = report(rw.allreduce, {"loss": 1.0, "n": 100.0}, {"acc": 0.5, "loss": 1.0})
    assert "{'loss': float32[], 'n': float32[]}" in text
    assert "{'acc': float32[], 'loss': float32[]}" in text
    assert list(rw.allreduce([[1.0, 2.0], (3.0, 4.0)][rw.rank()])) == [4, 6]


@pytest.mark.ranks(2, env=TRANSPORTS)
def test_bcast_of_none_fails_at_that_call():
    text = report(rw.bcast, 1.0, None)
    assert "bcast(root=0) of None" in text and "pass an array" in text
    assert rw.bcast(2.0 + rw.rank()) == 2
    assert rw.bcast(None) is None


@pytest.mark.ranks(2)
def test_every_collective_compares_keys_and_counts_an_empty_tree():
    x = jnp.ones(2)
    for name, call in COLLECTIVES.items():
        text = report(call, {"a": x}, {"b": x})
        assert "{'a': " in text and "{'b': " in text, name
        assert " of {}" in report(call, {"a": x}, {}), name
    assert rw.allreduce({}) == jax.jit(rw.allgather)({}) == rw.wait(rw.iallreduce({})) == {}


@pytest.mark.ranks(2)
def test_structure_is_compared_in_compiled_programs_and_derivatives():
    assert "{'y': float32[], 'x': " in report(
        jax.jit(rw.allreduce), Point(1.0, 2.0), Swapped(2.0, 1.0)
    )
    assert " of None" in report(jax.jit(rw.bcast), 1.0, None)
    gradient = jax.grad(lambda tree: sum(rw.shared(tree).values()))
    assert "{'b': float32[]}, backward pass" in report(gradient, {"a": 1.0}, {"b": 1.0})


def test_the_structure_adds_nothing_to_a_compiled_program():
    def operations(tree):
        text = jax.jit(rw.allreduce).lower(tree).as_text()
        return [word for word in text.split() if word.startswith("stablehlo.")]

    assert operations({"a": {"b": [1.0]}}) == operations(1.0)


def test_iallreduce_gives_the_ranks_its_structure_to_compare():
    """Its mismatch ends the job, since no rank waits for the others when it starts."""

    def compared(tree):
        equations = jax.make_jaxpr(rw.iallreduce)(tree).eqns
        (call,) = [eqn.params["call"] for eqn in equations if "call" in eqn.params]
        return repr(call.agreed())

    assert compared([1.0, 2.0]) == compared((3.0, 4.0))
    assert len({compared(tree) for tree in ({"a": 1.0}, {"b": 1.0}, 1.0, {}, None)}) == 5
