"""Shows rankwise each execution of a `jax.jit` that communicates. JAX has no public hook for it.

That orders the programs of different threads. It also keeps `jax_debug_nans` from running a program
a second time, in which this rank alone would repeat its calls.
"""

import threading
from collections.abc import Callable
from typing import Any

import jax

from rankwise._jax import guards
from rankwise._jax.effects import ORDER, Uses
from rankwise._jax.patch import Patch, Refusal, private

# Called with the slots of a program's collectives: before it is dispatched, and with its token.
before: list[Callable[[set[int]], None]] = []
after: list[Callable[[jax.Array, set[int]], None]] = []
_installed = False


def invalid_value() -> FloatingPointError:
    return FloatingPointError(
        "rankwise: invalid value (nan or inf) in the result of a function that communicates. JAX "
        "would now run it again to find the operation, but the other ranks would not. To find it, "
        "run the function under jax.disable_jit() on every rank."
    )


def _install() -> None:
    global _installed
    executable = private("interpreters.pxla.ExecuteReplicated")
    private("interpreters.pxla.ExecuteReplicated.ordered_effects")
    private("interpreters.pxla.ExecuteReplicated.keepalive")
    tokens = private("dispatch.runtime_tokens")
    found_invalid = private("api_util.InternalFloatingPointError")
    plain = executable.__call__
    assert isinstance(tokens.current_tokens, dict)

    def execute(self: Any, *args: Any) -> Any:
        if ORDER not in self.ordered_effects:
            return plain(self, *args)
        slots = {
            item.slot for item in self.keepalive if isinstance(item, Uses) and item.slot is not None
        }
        for listener in before:
            listener(slots)
        try:
            results = plain(self, *args)
        except found_invalid:
            raise invalid_value() from None
        for recorder in after:
            recorder(tokens.current_tokens[ORDER]._buf, slots)
        return results

    executable.__call__, _installed = execute, True


def _is_unsafe() -> bool:
    flags = jax.config.values
    in_main_thread = threading.current_thread() is threading.main_thread()
    return flags["jax_debug_nans"] or flags["jax_debug_infs"] or not in_main_thread


def _guard(patch: Patch) -> None:
    guards.refuse_calls(patch, when=_is_unsafe)
    # No guard sees a thread call a function that is compiled already. This keeps it in order.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


PATCH = Patch(
    "threads take turns on a communicator, and jax_debug_nans repeats no call",
    _install,
    needed=lambda: not _installed,
    refusal=Refusal(
        "a call in a second thread, or under jax_debug_nans or jax_debug_infs",
        _guard,
        "communicate in the main thread with those flags off",
    ),
)
