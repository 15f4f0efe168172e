"""Non-blocking calls, over pytrees."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from rankwise import _comm
from rankwise._comm import CommLike, Group
from rankwise._core import native, sites
from rankwise._core.native import Kind
from rankwise._ops import reductions, trees
from rankwise._ops.envelopes import Envelope, Status, envelope
from rankwise._ops.reductions import OpLike
from rankwise._primitives import anchors, fusion, requests
from rankwise._primitives.call import Call, Origin, Type

_started = itertools.count(1)


class _Spec(NamedTuple):
    """What a request will yield. It leaves out the source line, so that a loop can renew it."""

    calls: tuple[Call, ...]  # One for each handle.
    slot: int
    tree: Any
    types: tuple[Type, ...]  # Of the user's leaves.
    status: bool = False
    op: reductions.Op | None = None
    groups: tuple[tuple[int, ...], ...] = ()  # The leaves that each handle has fused.


@jax.tree_util.register_pytree_node_class
class Request:
    """A call that is under way. It is a pytree, and the core owns its buffer. Pass it to `wait`."""

    def __init__(self, spec: _Spec, peers: Envelope, handles: list[Any], order: int = 0) -> None:
        self._spec, self._peers, self._handles, self._order = spec, peers, handles, order

    def tree_flatten(self) -> tuple[Any, _Spec]:
        return (self._peers, self._handles), self._spec

    @classmethod
    def tree_unflatten(cls, spec: _Spec, children: Any) -> "Request":
        return cls(spec, *children)

    def __repr__(self) -> str:
        return f"Request({', '.join(call.describe() for call in self._spec.calls)})"


def _start_message(
    kind: Kind, name: str, x: Any, group: Group, peers: Envelope, status: bool
) -> Request:
    leaves, tree = trees.flatten(x, "x" if kind == Kind.ISEND else "like")
    data = [trees.key_data(leaf) for leaf in leaves]
    call = Call(kind, group.rank, group.size, name, trees.types_of(data))
    operands = data if kind == Kind.ISEND else anchors.anchors(*data)
    starting = call._replace(wildcard=peers.may_be_wild(if_traced=False))
    handles = requests.start(starting, Origin(group.slot, sites.here()), *peers, *operands)
    spec = _Spec((call,), group.slot, tree, trees.types_of(leaves), status)
    return Request(spec, peers, list(handles), next(_started))


def isend(x: Any, dest: Any, *, tag: Any = 0, comm: CommLike = None) -> Request:
    """Starts a `send`."""
    group = _comm.resolve(comm)
    return _start_message(
        Kind.ISEND, "isend()", x, group, envelope(group, dest=dest, tag=tag), False
    )


def irecv(
    like: Any, source: Any, *, tag: Any = 0, status: bool = False, comm: CommLike = None
) -> Request:
    """Starts a `recv`."""
    group = _comm.resolve(comm)
    peers = envelope(group, source=source, recvtag=tag)
    return _start_message(Kind.IRECV, "irecv()", like, group, peers, bool(status))


def iallreduce(
    x: Any, op: OpLike = "sum", *, replicated: bool = False, comm: CommLike = None
) -> Request:
    """Starts an `allreduce`."""
    group, (leaves, tree), how = _comm.resolve(comm), trees.flatten(x), reductions.resolve(op)
    how.check(leaves)
    groups = trees.by_dtype([leaf.dtype for leaf in leaves])
    # A derivative's request without any peer would not start, so this one names a destination.
    peers = Envelope(*np.array([0, 0, native.NO_PEER, 0], np.int32))
    origin, calls, handles = Origin(group.slot, sites.here()), [], []
    for indices in groups:
        members = [leaves[index] for index in indices]
        whole = fusion.join(members, (), [x.size for x in members]) if indices[1:] else members[0]
        whole = how.prepare(whole)
        call = Call(
            Kind.IALLREDUCE,
            group.rank,
            group.size,
            f"iallreduce({how.name})",
            trees.types_of([whole]),
            like=trees.types_of(members),
            op=how.core,
            object=how.object,
            replicated=bool(replicated),
        )
        calls.append(call)
        handles += requests.start(call, origin, *peers, whole)
    types, fused = trees.types_of(leaves), tuple(map(tuple, groups))
    spec = _Spec(tuple(calls), group.slot, tree, types, op=how, groups=fused)
    return Request(spec, peers, handles, next(_started))


def wait(request: Any, *, comm: CommLike = None) -> Any:
    """Completes a request, or any pytree of them, and returns what each call would have."""
    _comm.resolve(comm)  # Each request knows its own.
    tree: Any
    found, tree = jax.tree.flatten(request, is_leaf=lambda node: isinstance(node, Request))
    for item in found:
        if not isinstance(item, Request):
            raise TypeError(
                f"rankwise: request holds an object of type {type(item).__name__}, which is "
                "no request. Pass what isend, irecv or iallreduce returned."
            )
    # The order of starting, where it is known, is one that a backward pass can retrace.
    turns = sorted(range(len(found)), key=lambda index: found[index]._order)
    results = {index: _wait(found[index]) for index in turns}
    return tree.unflatten(results[index] for index in range(len(found)))


def _wait(request: Request) -> Any:
    spec = request._spec
    origin = Origin(spec.slot, sites.here())
    # A request that has left a vmap or a scan has leading axes, which its result gets too.
    batch = request._handles[0].shape[:-1] if request._handles else ()
    arrived = [
        requests.wait(call._replace(batch=batch), origin, *request._peers, handle)
        for call, handle in zip(spec.calls, request._handles, strict=True)
    ]
    if spec.op is not None:
        leaves: list[Any] = [None] * len(spec.types)
        for indices, (whole, _) in zip(spec.groups, arrived, strict=True):
            shapes = [spec.types[index][1] for index in indices]
            whole = spec.op.finish(whole, spec.types[indices[0]][0], spec.calls[0].size)
            parts = [whole]
            if indices[1:]:
                widths = [math.prod(shape) for shape in shapes]
                parts = fusion.split(whole, widths, [(*batch, *shape) for shape in shapes])
            for index, part in zip(indices, parts, strict=True):
                leaves[index] = part
        return spec.tree.unflatten(leaves)
    if spec.calls[0].kind == Kind.ISEND:
        return None
    *data, receipt = arrived[0]
    y = spec.tree.unflatten(map(trees.restore_key, data, [dtype for dtype, _ in spec.types]))
    return (y, Status(receipt[..., 0], receipt[..., 1])) if spec.status else y
