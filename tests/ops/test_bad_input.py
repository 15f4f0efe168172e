"""Bad arguments raise before anything is sent, and name the argument, the value and a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rankwise as rw

X = np.ones((3, 2), np.float32)


def mpi():
    from mpi4py import MPI

    return MPI


CASES = [
    (lambda: rw.bcast(X, 2), ValueError, "root=2 .* Pass 0 to 1"),
    (lambda: rw.reduce(X, root=-1), ValueError, "root=-1 .* Pass 0 to 1"),
    (lambda: rw.gather(X, 0.5), TypeError, "root=0.5 .* Pass an int"),
    (lambda: jax.jit(rw.bcast)(X, 0), TypeError, "root is traced.*static_argnames"),
    (lambda: rw.allreduce(X, "add"), ValueError, "op='add' .* 'sum'"),
    (lambda: rw.allreduce(X, max), TypeError, "op=<built-in function max>"),
    (lambda: rw.allreduce(X, mpi().MAXLOC), ValueError, "op=MPI.MAXLOC"),
    (lambda: rw.allreduce([X, 1j], "max"), TypeError, "op='max' .* complex64.*abs"),
    (lambda: rw.allreduce(X, mpi().BAND), TypeError, "op='MPI.BAND' .* float32"),
    (lambda: rw.allreduce(jax.random.key(0)), TypeError, "op='sum' .* key.*rw.bcast"),
    (lambda: rw.allreduce({"a": X, "b": "text"}), TypeError, r"x\['b'\] is 'text'"),
    (lambda: rw.bcast(np.array(["a"])), TypeError, "x is an array of <U1"),
    (lambda: rw.reduce_scatter(X, tiled=True), ValueError, "length 3 along axis=0.*Pad"),
    (lambda: rw.alltoall(X), ValueError, "length 3 along split_axis=0.*tiled=True"),
    (lambda: rw.allgather(X, axis=3), ValueError, "axis=3 .* Pass -3 to 2"),
    (lambda: rw.scatter(X, rw.rank()), ValueError, "has 3 rows.*Pass x with 2"),
    (lambda: rw.scatter(1.0), ValueError, "x is a scalar"),
    (lambda: rw.allreduce(X, comm=mpi().COMM_NULL), ValueError, "comm is MPI.COMM_NULL"),
    (lambda: rw.allreduce(X, comm=0), TypeError, "comm=0 is no communicator"),
    (lambda: rw.world().free(), ValueError, "cannot be freed"),
    (lambda: rw.world().split(-5), ValueError, "color=-5"),
    (lambda: jax.jit(lambda: rw.world().split(0))(), RuntimeError, "outside jit"),
    (lambda: rw.allgatherv(X, [3]), ValueError, r"counts=\[3\].*Pass 2 ints"),
    (lambda: rw.allgatherv(X, [2, 2]), ValueError, r"has 3 rows, but counts=\[2, 2\]"),
    (lambda: rw.gatherv(X, [-1, 3]), ValueError, "negative"),
    (lambda: rw.scatterv(X, [1, 1], rw.rank()), ValueError, "has 3 rows.*adds up to 2"),
    (lambda: rw.alltoallv(X, [1.0, 1.0], capacity=3), ValueError, "dtype float32"),
    (lambda: rw.send(X, 2), ValueError, "dest=2 .* Pass 0 to 1"),
    (lambda: rw.irecv(X, 7), ValueError, "source=7"),
    (lambda: rw.send(X, rw.ANY_SOURCE), ValueError, "dest=.* Pass 0 to 1"),
    (lambda: rw.send(X, 0, tag=2**31), ValueError, "tag=2147483648 .* from 0 to"),
    (lambda: rw.wait([X]), TypeError, "no request"),
    (lambda: rw.Grid((3, -1)), ValueError, r"shape=\(3, -1\) does not fit 2 ranks.*\(2, 1\)"),
    (lambda: rw.Grid((2, 1), periodic=[True]), ValueError, r"periodic=\[True\]"),
    (lambda: rw.Grid(2).gather(X, 8), ValueError, r"block has shape \(3, 2\).* is \(4,\)"),
    (
        lambda: rw.halo_exchange(np.ones(5), rw.Grid(2), 2),
        ValueError,
        "width=2 is wider than the block",
    ),
    (lambda: rw.stats.mean(X, 1), ValueError, "axis=1 leaves out axis 0"),
    (lambda: rw.random.split(3), TypeError, "key=3"),
    (lambda: rw.grad(jnp.sin)(X), TypeError, "needs a real scalar"),
    (
        lambda: jax.linear_transpose(lambda x: rw.allreduce(x, "max"), X)(X),
        NotImplementedError,
        "not linear",
    ),
]


@pytest.mark.ranks(2)
def test_bad_arguments(capsys):
    rw.set_logging(True)
    try:
        for call, kind, message in CASES:
            with pytest.raises(kind, match=f"rankwise: .*{message}"):
                call()
    finally:
        rw.set_logging(False)
    assert capsys.readouterr().out == ""


@pytest.mark.ranks(2)
def test_an_intercommunicator():
    inter = mpi().COMM_SELF.Create_intercomm(0, mpi().COMM_WORLD, 1 - rw.rank())
    for use in (lambda: rw.allreduce(X, comm=inter), lambda: rw.Comm(inter)):
        with pytest.raises(ValueError, match=r"is an intercommunicator.*Merge"):
            use()
    inter.Free()
