"""Blocking messages between two ranks, over pytrees."""

import functools
from typing import TYPE_CHECKING, Any

from rankwise import _comm
from rankwise._comm import CommLike
from rankwise._core import mpi_library, native, sites
from rankwise._core.native import Kind
from rankwise._jax import tracing
from rankwise._ops import trees
from rankwise._ops.collectives import run
from rankwise._ops.envelopes import Status, envelope
from rankwise._primitives import anchors, messages
from rankwise._primitives.call import Call, Origin

if TYPE_CHECKING:
    from mpi4py import MPI

ANY_SOURCE = native.ANY_SOURCE
ANY_TAG = native.ANY_TAG


def transfer(
    x: Any,
    like: Any,
    *,
    dest: Any = None,
    source: Any = None,
    tag: Any = 0,
    recvtag: Any = 0,
    comm: CommLike = None,
    fill: "MPI.Status | None" = None,
) -> tuple[Any, Status]:
    """`sendrecv` with the status of what was received. The core writes `fill` as the call runs."""
    if fill is not None and tracing.is_eager():
        # One scratch object serves all eager calls, so that they share an executable.
        with mpi_library.scratch_status() as scratch:
            result = _transfer(
                x, like, dest, source, tag, recvtag, comm, mpi_library.number_of(scratch)
            )
            result[1].block_until_ready()
            fill.tomemory()[:] = scratch.tomemory()
    else:
        number = 0 if fill is None else mpi_library.number_of(fill)
        result = _transfer(x, like, dest, source, tag, recvtag, comm, number)
    return result[0], Status(*result[1])


def _transfer(
    x: Any, like: Any, dest: Any, source: Any, tag: Any, recvtag: Any, comm: CommLike, fill: int = 0
) -> tuple[Any, Any]:
    group = _comm.resolve(comm)
    peers = envelope(group, dest=dest, source=source, tag=tag, recvtag=recvtag)
    sent = [trees.key_data(leaf) for leaf in trees.flatten(x)[0]]
    leaves, tree = trees.flatten(like, "like")
    wanted = [trees.key_data(leaf) for leaf in leaves]
    call = Call(
        Kind.TRANSFER,
        group.rank,
        group.size,
        "send()" if like is None else "recv()" if x is None else "sendrecv()",
        trees.types_of(sent),
        like=trees.types_of(wanted),
        wildcard=peers.may_be_wild(if_traced=True),
        object=fill,
    )
    origin = Origin(group.slot, sites.here())
    *arrived, receipt = messages.transfer(call, origin, *peers, *sent, *anchors.anchors(*wanted))
    dtypes = [leaf.dtype for leaf in leaves]
    return tree.unflatten(map(trees.restore_key, arrived, dtypes)), receipt


def sendrecv(
    x: Any,
    *,
    dest: Any,
    source: Any,
    like: Any = None,
    tag: Any = 0,
    recvtag: Any = None,
    comm: CommLike = None,
) -> Any:
    """Sends `x` to `dest`, and receives something shaped as `like` (default: `x`) from `source`."""
    like, recvtag = x if like is None else like, tag if recvtag is None else recvtag
    return _transfer(x, like, dest, source, tag, recvtag, comm)[0]


def send(x: Any, dest: Any, *, tag: Any = 0, comm: CommLike = None) -> None:
    """Sends `x` to `dest` as one message."""
    _transfer(x, None, dest, None, tag, 0, comm)


def recv(
    like: Any, source: Any, *, tag: Any = 0, status: bool = False, comm: CommLike = None
) -> Any:
    """Receives something shaped as `like`. With `status=True`, returns `(y, status)`."""
    y, receipt = _transfer(None, like, None, source, 0, tag, comm)
    return (y, Status(*receipt)) if status else y


def shift(x: Any, offset: int = 1, *, periodic: bool = True, comm: CommLike = None) -> Any:
    """Rank `r` gets the `x` of rank `r - offset`, or zeros if there is none. Collective."""
    group, (leaves, tree) = _comm.resolve(comm), trees.flatten(x)
    offset = trees.static_int("offset", offset)
    if periodic:
        offset %= group.size

    def peer(rank: int) -> int:
        return rank % group.size if periodic or 0 <= rank < group.size else native.NO_PEER

    name = f"shift({offset})" if periodic else f"shift({offset}, periodic=False)"
    route = peer(group.rank + offset), peer(group.rank - offset)
    return tree.unflatten(
        run(Kind.PERMUTE, name, group, leaves, trees.types_of(leaves), local=route)
    )


def tie(x: Any, anchor: Any, *, comm: CommLike = None) -> Any:
    """`x`, counted by autodiff and by vmap as depending on `anchor`. It does not communicate.

    A rank whose operand is a mere placeholder uses it to take part in a derivative.
    """
    _comm.resolve(comm)
    leaves, tree = trees.flatten(x, "like")
    links = anchors.anchors(*trees.flatten(anchor, "anchor")[0])
    return tree.unflatten(functools.reduce(anchors.tie, links, leaf) for leaf in leaves)
