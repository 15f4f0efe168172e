"""Loads the C++ core, which describes its enumerations, constants and structs by name.

Values are written only in `native/`. Where Python has to repeat names, for the sake of type
checkers, they are compared with the core's here, as the package is imported.
"""

import collections
import ctypes
import enum
import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_Enum = TypeVar("_Enum", bound=type[enum.Enum])
_Record = TypeVar("_Record", bound=type[tuple])


@functools.cache
def load() -> ctypes.CDLL:
    # An editable install keeps the compiled file in a second folder of the package.
    for folder in sys.modules["rankwise"].__path__:
        path = Path(folder, "librankwise_core.so")
        if path.exists():
            return ctypes.CDLL(str(path))
    raise ImportError(
        "rankwise: the compiled core, librankwise_core.so, is missing. "
        "Install the package with pip, which builds it."
    )


def _out_of_step(difference: str) -> ImportError:
    return ImportError(
        f"rankwise: the compiled core does not match the package's Python: {difference}. Install "
        "the package again, which rebuilds the core. After an edit, make native/ and _core/ agree."
    )


def function(name: str) -> "ctypes._NamedFuncPointer":
    if not hasattr(load(), name):
        raise _out_of_step(f"it has no function {name}")
    return getattr(load(), name)


@functools.cache
def _sections() -> dict[str, dict[str, str]]:
    describe = function("rw_schema")
    describe.restype = ctypes.c_char_p
    sections: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for line in describe().decode().splitlines():
        section, name, value = line.split("\t")
        sections[section][name] = value
    return sections


def texts(section: str) -> dict[str, str]:
    return _sections()[section]


def numbers(section: str) -> dict[str, int]:
    """By the names that Python uses: `ReduceScatter` is `REDUCE_SCATTER`."""
    return {
        re.sub("(?<=[a-z])(?=[A-Z])", "_", name).upper(): int(value)
        for name, value in texts(section).items()
    }


def number(name: str, section: str = "constants") -> int:
    found = numbers(section).get(name)
    if found is None:
        raise _out_of_step(f"it has no {name} in {section}")
    return found


def values_of(section: str) -> Callable[..., int]:
    """As an enumeration's `_generate_next_value_`, makes `enum.auto()` the core's value."""
    return lambda name, *_: number(name, section)


def enumeration(cls: _Enum) -> _Enum:
    """Checks that the core's enumeration of this name has the same members."""
    own = {name: member.value for name, member in cls.__members__.items()}
    if differing := {name for name, _ in own.items() ^ numbers(cls.__name__).items()}:
        raise _out_of_step(f"they differ on {', '.join(sorted(differing))} in {cls.__name__}")
    return cls


def record(cls: _Record, *, field_bytes: int = 8) -> _Record:
    """Checks that the core's struct of this name has a named tuple's fields, in the same order."""
    name, own = cls.__name__, list(vars(cls)["_fields"])
    theirs = re.findall(r"(\w+)\s*[,;]", texts("fields").get(name, ""))
    if own != theirs:
        raise _out_of_step(f"{name} has the fields {theirs} in the core, and {own} in Python")
    if int(texts("bytes")[name]) != field_bytes * len(own):
        raise _out_of_step(f"the fields of {name} do not have {field_bytes} bytes each")
    return cls
