"""Program order between compiled programs, and waiting for them.

JAX orders the programs of one thread by passing an empty array, the token, from each to the next.
`rw.jit` and eager calls pass that same array as an ordinary argument. This module adds what JAX
does not track: the pending work of other threads, and which errors the program has seen.
"""

import collections
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankwise._jax.patches import execute_hook, execution_streams, seen_errors, shared_token

_MAIN = threading.main_thread()
_JaxRuntimeError = jax.errors.JaxRuntimeError


class _Thread(threading.local):
    def __init__(self) -> None:
        self.key = threading.current_thread()
        # The errors that have reached this thread since it last dispatched a program.
        self.caught: collections.deque[str] = collections.deque(maxlen=8)
        if self.key is not _MAIN:
            execution_streams.use_own_queue()
        for other, token in list(_by_thread.items()):
            if not other.is_alive() and (token.is_deleted() or token.is_ready()) and not _unseen:
                _by_thread.pop(other, None)


_by_thread: dict[threading.Thread, Any] = {}  # The last token of each thread.
_by_slot: dict[int, tuple[threading.Thread, Any]] = {}  # And of each communicator's collectives.
_unseen: set[str] = set()  # Errors of the core that no exception has carried yet.
_seen: list[str] = []
_thread = _Thread()


def take(slots: Iterable[int]) -> jax.Array:
    """The token for a program that this thread is about to dispatch."""
    _prepare(slots)
    if (token := shared_token.get()) is not None:
        return token
    with jax.transfer_guard("allow"):
        return jax.device_put(np.zeros(0, bool))


def _record(token: jax.Array, slots: Iterable[int]) -> None:
    """Notes the token that a program returned."""
    key = _thread.key
    _by_thread[key] = token
    for slot in slots:
        _by_slot[slot] = key, token


def run(program: Any, slots: Iterable[int], args: Any, kwargs: Any) -> Any:
    """Runs a program that takes and returns the token first."""
    token = take(slots)
    if _thread.key is not _MAIN:
        jax.block_until_ready((token, args, kwargs))  # So that a small program runs in this thread.
    try:
        token, result = program(token, *args, **kwargs)
    except ValueError as error:
        # JAX's fast path raises this if the program fails before it returns, as on a GPU.
        if any(text in str(error) for text in list(_unseen)):
            raise _JaxRuntimeError(str(error)) from None
        raise
    if token is not None:
        shared_token.put(token)
        _record(token, slots)
    return result


def take_turns(slots: Iterable[int]) -> None:
    """Waits for the collectives that other threads have dispatched on these communicators."""
    for slot in slots:
        owner, token = _by_slot.get(slot, (None, None))
        if token is not None and owner is not _thread.key:
            del _by_slot[slot]
            _wait(token)


def forget(slot: int) -> None:
    _by_slot.pop(slot, None)


def flush(*, all_threads: bool, abandon_daemons: Callable[[], bool] | None = None) -> None:
    """Waits for the programs of this thread and of ended ones, and raises their first error.

    `abandon_daemons` is polled while a live daemon thread's program is pending, and ends the wait.
    """
    if execute_hook.PATCH.cause:  # Then the programs of `jax.jit` are not on record.
        jax.effects_barrier()
    errors = []
    for thread, token in list(_by_thread.items()):
        if abandon_daemons and thread.daemon and thread.is_alive():
            while not (done := token.is_deleted() or token.is_ready()) and not abandon_daemons():
                pass
            if not done:
                continue
        if all_threads or thread is _thread.key or not thread.is_alive():
            try:
                _wait(token)
            except _JaxRuntimeError as error:
                errors.append(error)
                if thread is not _thread.key:
                    _by_thread.pop(thread, None)
    _prepare(())
    if errors:
        _restart()
        raise errors[0]


def note_error(text: str) -> None:
    """Called as a call fails in the core."""
    _unseen.add(text)


def note_seen(message: str) -> None:
    """Called with the message of an exception that may carry such an error."""
    _thread.caught.append(message)
    for text in [text for text in list(_unseen) if text in message]:
        _unseen.discard(text)
        _seen[:] = [*_seen[-7:], text]


def unseen_errors() -> list[str]:
    return sorted(_unseen)


def _wait(token: Any) -> None:
    known = (set(_seen) - _unseen) | set(_thread.caught)
    try:
        if not token.is_deleted():
            token.block_until_ready()
    except _JaxRuntimeError as error:
        if not any(text in str(error) for text in known):
            raise


def _restart() -> None:
    shared_token.drop()
    _by_thread.pop(_thread.key, None)


def _drain_queue() -> None:
    """Waits for this thread's programs without their token: any but a tiny one queues behind."""
    with jax.transfer_guard("allow"):
        jnp.matmul(*np.zeros((2, 64, 64), np.float32)).block_until_ready()


def _prepare(slots: Iterable[int]) -> None:
    caught = _thread.caught
    if (token := _by_thread.get(_thread.key)) is not None:
        if token.is_deleted():  # As by a program that deletes all of `jax.live_arrays()`.
            _drain_queue()
            _restart()
        # An error spreads to every program that takes the token. Once the user has had it as an
        # exception, the chain starts afresh, so that a program can catch it and go on. Waiting for
        # the programs in flight makes that the same point on every rank.
        elif caught or (_seen and token.is_ready()):
            _wait(token)
            try:
                token.block_until_ready()
            except _JaxRuntimeError:
                _restart()
    caught.clear()
    take_turns(slots)


execute_hook.before.append(_prepare)
execute_hook.after.append(_record)
seen_errors.listeners.append(note_seen)
