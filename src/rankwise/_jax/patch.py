"""A patch: a use of JAX's private names that may stop fitting with any release."""

import dataclasses
import enum
import pkgutil
import types
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from rankwise._jax import versions


def private(name: str) -> Any:
    """`jax._src.<name>`. Only a patch's `install` calls it, so a missing name harms no other."""
    return pkgutil.resolve_name(f"jax._src.{name}")


def with_partial_eval(rule: Any, **replacements: Any) -> Callable[..., Any]:
    """A copy of one of JAX's rules, for which these functions of its `pe` are replaced."""
    changed = types.SimpleNamespace(**{**vars(rule.__globals__["pe"]), **replacements})
    copy = types.FunctionType(
        rule.__code__,
        {**rule.__globals__, "pe": changed},
        None,
        rule.__defaults__,
        rule.__closure__,
    )
    copy.__kwdefaults__ = rule.__kwdefaults__
    return copy


class State(enum.Enum):
    NOT_NEEDED = "not needed"
    INSTALLED = "installed"
    UNFIT = "does not fit this JAX"


@dataclasses.dataclass(frozen=True)
class Refusal:
    """What is wrong without a patch for correctness."""

    construct: str
    # Arranges that a use of the construct calls `refuse`. It may use only JAX's public names.
    guard: Callable[["Patch"], None]
    workaround: str = ""


@dataclasses.dataclass(eq=False)
class Patch:
    purpose: str
    # Raises if this JAX does not suit it, and looks up all names before it changes any.
    install: Callable[[], None]
    # Whether JAX lacks the behaviour. It is asked again after `install`, to see that it worked.
    needed: Callable[[], bool]
    refusal: Refusal | None = None  # `None` for an optional patch.
    state: State = State.NOT_NEEDED
    cause: str = ""

    def apply(self) -> None:
        try:
            if self.needed():
                self.install()
                if self.needed():
                    raise RuntimeError("it had no effect")
                self.state = State.INSTALLED
        except Exception as error:
            self.state, self.cause = State.UNFIT, f"{type(error).__name__}: {error}"
            if self.refusal:
                self.refusal.guard(self)

    def complaint(self) -> str:
        assert self.refusal
        instead = f"{self.refusal.workaround}, or " if self.refusal.workaround else ""
        return (
            f"JAX {jax.__version__} has changed what rankwise needs for {self.refusal.construct} "
            f"({self.cause}). To go on, {instead}{versions.REMEDY}."
        )

    def refuse(self) -> NoReturn:
        raise NotImplementedError(f"rankwise: {self.complaint()}")
