"""Program order between compiled programs, and waiting for them.

JAX orders the programs of one thread by passing an empty array, the token, from each to the next.
`rw.jit` and eager calls pass that same array as an ordinary argument. This module adds what JAX
does not track: the pending work of other threads, and which errors the program has seen.
"""

import threading
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax._src import array, core, dispatch
from jax._src.interpreters import pxla

from rankwise._dispatch import executor
from rankwise._jax.effects import ORDER, Uses

_MAIN = threading.main_thread()
_tokens = dispatch.runtime_tokens
_JaxRuntimeError = jax.errors.JaxRuntimeError


class _Thread(threading.local):
    def __init__(self) -> None:
        self.key = threading.current_thread()
        executor.use_own_queue()
        for other, token in list(_by_thread.items()):
            if not other.is_alive() and token.is_ready() and not _unseen:
                _by_thread.pop(other, None)


_by_thread: dict[threading.Thread, Any] = {}  # The last token of each thread.
_by_slot: dict[int, tuple[threading.Thread, Any]] = {}  # And of each communicator's collectives.
_unseen: set[str] = set()  # Errors of the core that no exception has carried yet.
_seen: list[str] = []
_thread = _Thread()


def take(slots: Iterable[int]) -> jax.Array:
    """The token for a program that this thread is about to dispatch."""
    _prepare(slots)
    token = _tokens.current_tokens.get(ORDER)
    if token is None:
        with jax.transfer_guard("allow"):
            return jax.device_put(np.zeros(0, bool))
    buffer: Any = token._buf
    if buffer._committed:  # It must not tie the next program to the devices of the last.
        shard = buffer.addressable_data(0)
        return array.ArrayImpl(
            shard.aval, shard.sharding, [shard], committed=False, _skip_checks=True
        )
    return buffer


def give(token: jax.Array, slots: Iterable[int]) -> None:
    """Records the token that a program returned."""
    _tokens.current_tokens[ORDER] = core.Token(token)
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
        give(token, slots)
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


def flush(*, all_threads: bool) -> None:
    """Waits for the programs of this thread and of ended ones, and raises their first error."""
    errors = []
    for thread, token in list(_by_thread.items()):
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
    for text in [text for text in list(_unseen) if text in message]:
        _unseen.discard(text)
        _seen[:] = [*_seen[-7:], text]


def unseen_errors() -> list[str]:
    return sorted(_unseen)


def _wait(token: Any) -> None:
    known = set(_seen) - _unseen
    try:
        token.block_until_ready()
    except _JaxRuntimeError as error:
        if not any(text in str(error) for text in known):
            raise


def _restart() -> None:
    _tokens.current_tokens.pop(ORDER, None)
    _tokens.output_runtime_tokens.clear()
    _by_thread.pop(_thread.key, None)


def _prepare(slots: Iterable[int]) -> None:
    key = _thread.key
    # An error spreads to every program that takes the token. Once the user has had it as an
    # exception, the chain starts afresh, so that a program can catch it and go on.
    if _seen and key in _by_thread and (token := _by_thread[key]).is_ready():
        _wait(token)
        try:
            token.block_until_ready()
        except _JaxRuntimeError:
            _restart()
    take_turns(slots)


def _init_error(self: Any, *args: Any, **kwargs: Any) -> None:
    _plain_init_error(self, *args, **kwargs)
    note_seen(str(self))


def _execute(self: Any, *args: Any) -> Any:
    """Runs a program of plain `jax.jit`."""
    if ORDER not in self.ordered_effects:
        return _plain_execute(self, *args)
    slots = {
        item.slot for item in self.keepalive if isinstance(item, Uses) and item.slot is not None
    }
    _prepare(slots)
    result = _plain_execute(self, *args)
    give(_tokens.current_tokens[ORDER]._buf, slots)
    return result


def _token_input(self: Any, effect: Any, devices: Any) -> Any:
    """Skips JAX's `device_put` of a token that is in place: most of a small call's cost."""
    token = self.current_tokens.get(effect) if effect is ORDER and len(devices) == 1 else None
    if token is not None and token._buf.sharding.device_set == {devices[0]}:
        return token
    return _plain_token_input(self, effect, devices)


_plain_execute = pxla.ExecuteReplicated.__call__
_plain_init_error = _JaxRuntimeError.__init__
_plain_token_input = dispatch.RuntimeTokenSet.get_token_input
pxla.ExecuteReplicated.__call__ = _execute  # type: ignore[method-assign]
dispatch.RuntimeTokenSet.get_token_input = _token_input  # type: ignore[method-assign,assignment]
_JaxRuntimeError.__init__ = _init_error
