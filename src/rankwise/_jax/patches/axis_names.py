"""Lets `gmap` choose the axis names in scope. JAX's public interface can only add one."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from rankwise._jax.patch import Patch, Refusal, private

_context: Any = None


def named_axes() -> dict[Hashable, int]:
    """The axis names in scope, with their sizes."""
    return dict(_context.axis_env.axis_sizes) if not PATCH.cause else {}


@contextlib.contextmanager
def only_named_axes(sizes: Mapping[Hashable, int]) -> Iterator[None]:
    """Puts exactly these axis names in scope."""
    if PATCH.cause:
        if sizes:
            PATCH.refuse()
        yield
        return
    outer = inner = _context.axis_env
    for name in outer.axis_names():
        inner = inner.pop_pure(name)
    _context.set_axis_env(inner.extend_pure(sizes.items()))
    try:
        yield
    finally:
        _context.set_axis_env(outer)


def _install() -> None:
    global _context
    _context = private("core.trace_ctx")


def _needed() -> bool:
    if _context is None:
        return True
    with only_named_axes({"outer": 2}), only_named_axes({"inner": 3}):
        return named_axes() != {"inner": 3}


PATCH = Patch(
    "gmap binds an axis name",
    _install,
    _needed,
    Refusal("gmap or pmap with an axis_name", lambda _: None, "use jax.vmap"),
)
