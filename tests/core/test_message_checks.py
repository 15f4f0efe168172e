"""A message that does not fit its receive: in size always, and in dtype with RANKWISE_CHECK=1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jobs import TRANSPORTS

import rankwise as rw

pytestmark = pytest.mark.ranks(2, env=TRANSPORTS)


@pytest.fixture
def comm():
    fresh = rw.Comm(rw.world())
    yield fresh
    assert rw.allreduce(1, comm=fresh) == 2
    fresh.free()


@pytest.fixture
def checked(monkeypatch, request):
    monkeypatch.setenv("RANKWISE_CHECK", "1")
    return request.getfixturevalue("comm")


def assert_fails(pattern, call):
    with pytest.raises(jax.errors.JaxRuntimeError, match=pattern):
        jax.block_until_ready(call())
        rw.flush()


@pytest.mark.parametrize("posted_first", [True, False])
@pytest.mark.parametrize(("items", "room"), [(200_000, 2), (10**7, 2), (10**7, 200_000)])
def test_a_message_that_is_too_long_for_irecv(comm, items, room, posted_first):
    """Were 40 MB written past the buffer, the process would not survive. Both ranks receive."""
    from mpi4py import MPI

    peer, data = 1 - comm.rank, np.ones(items, np.float32)
    if posted_first:
        request = rw.irecv(jnp.zeros(room), peer, comm=comm)
    rw.barrier(comm=comm)
    rw.flush()
    sending = comm.mpi.Isend(data, peer)
    if not posted_first:
        comm.mpi.Probe(peer)
        request = rw.irecv(jnp.zeros(room), peer, comm=comm)
    tells = items < 10**6 or MPI.get_vendor()[0] == "Open MPI"
    size = data.nbytes if tells else rf"(more than \d+|{data.nbytes})"
    assert_fails(f"has {size} bytes, but like has {4 * room}", lambda: rw.wait(request))
    sending.Wait()


@pytest.mark.parametrize("items", [1, 100_000, 300_000])
def test_a_message_that_fits_irecv_arrives_whole(comm, items):
    peer, rows = 1 - comm.rank, np.arange(2 * items, dtype=np.int32).reshape(2, -1)
    request = rw.irecv(rows[0], peer, comm=comm)
    rw.send(rows[comm.rank], peer, comm=comm)
    np.testing.assert_array_equal(rw.wait(request), rows[peer])


@pytest.mark.parametrize("long", [3, 200_000])
def test_a_halo_strip_that_is_too_long(comm, long):
    grid, widths = rw.Grid((2, 1), periodic=(True, False), comm=comm), (2, long)
    own, other = widths[comm.rank], widths[1 - comm.rank]
    assert_fails(
        f"sent {4 * other} bytes where {4 * own} were expected",
        lambda: rw.halo_exchange(jnp.ones((3, own)), grid, (1, 0)),
    )


def swap(comm, x, like, blocking):
    peer = 1 - comm.rank
    if blocking:
        return rw.sendrecv(x, dest=peer, source=peer, like=like, comm=comm)
    rw.wait(rw.isend(x, peer, comm=comm))
    return rw.wait(rw.irecv(like, peer, comm=comm))


@pytest.mark.parametrize("blocking", [True, False])
def test_dtypes_are_compared(checked, blocking):
    x, halves = np.arange(2, dtype=np.float32), np.ones(2, np.float16)
    assert_fails("holds float32, but like holds int32", lambda: swap(checked, x, (2, 1), blocking))
    like = halves.astype(jnp.bfloat16)
    assert_fails("float16, but like holds bfloat16", lambda: swap(checked, halves, like, blocking))
    assert swap(checked, (1.0, 2.0), x, blocking).tolist() == [1, 2]


def test_dtypes_of_a_message_to_oneself(checked):
    rw.send(1.0, checked.rank, comm=checked)
    assert_fails("holds float32, but like", lambda: rw.recv(0, checked.rank, comm=checked))


def test_dtypes_are_not_compared_without_the_setting(comm):
    assert swap(comm, np.float32(1), np.int32(0), True) == 0x3F800000


def test_mpi4py_can_be_at_either_end_of_a_checked_message(checked):
    peer, arrived = 1 - checked.rank, np.zeros(1, np.float32)
    rw.send(1.0, peer, comm=checked)
    rw.flush()
    checked.mpi.Recv(arrived, peer)
    checked.mpi.Send(np.int32([5]), peer)
    assert (arrived, rw.recv(0, peer, comm=checked)) == (1, 5)


def test_running_out_of_communicators(comm):
    from mpi4py import MPI

    if MPI.get_vendor()[0] != "MPICH":
        pytest.skip("this MPI has too many to use them all up")
    hoard, raw = [], MPI.COMM_WORLD.Dup()
    with pytest.raises(MPI.Exception):
        while True:
            hoard.append(MPI.COMM_SELF.Dup())
    try:
        for _ in range(3):  # With none, one and two to spare, of the three that it needs.
            for make in (lambda: rw.Comm(comm), lambda: comm.split(0)):
                with pytest.raises(RuntimeError, match=r"too many are alive.*call free\(\)"):
                    make()
            hoard.pop().Free()
        rw.Comm(comm).free()  # The failures have left nothing behind.
        assert rw.allreduce(1, comm=raw) == 2
    finally:
        for each in (*hoard, raw):
            each.Free()
