"""The `RANKWISE_*` environment variables, read and checked in one place."""

import math
import os
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")


def _text(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _refusal(name: str, good: str) -> ValueError:
    return ValueError(f"rankwise: {name}={os.environ[name]!r} is not a valid setting. Use {good}.")


def flag(name: str, default: T) -> bool | T:
    """A setting that is on or off; `default` if it is unset or empty."""
    text = _text(name)
    if not text:
        return default
    if text not in _ON + _OFF:
        raise _refusal(name, f"{', '.join(_ON)} to turn it on, or {', '.join(_OFF)} to turn it off")
    return text in _ON


def choice(name: str, choices: Sequence[str], default: T) -> str | T:
    """One of `choices`; `default` if the setting is unset or empty."""
    text = _text(name)
    if not text:
        return default
    if text not in choices:
        raise _refusal(name, " or ".join(choices))
    return text


def seconds(name: str, default: T) -> float | T:
    """A positive duration; `default` if it is unset or empty."""
    text = _text(name)
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise _refusal(name, "a positive number of seconds, such as 600, or leave it unset")
    return value
