"""The wrapper with which programs pass an mpi4py object as a static argument of `jit`."""

import dataclasses
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class HashableMPIType(Generic[T]):
    """Equal to another one that wraps the very same object.

    Handles would not do, since MPI reuses that of a freed communicator.
    """

    wrapped: T

    def __hash__(self) -> int:
        return id(self.wrapped)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashableMPIType) and self.wrapped is other.wrapped


def unpack_hashable(item: HashableMPIType[T] | T) -> T:
    """The wrapped object, or `item` if it is no wrapper."""
    return item.wrapped if isinstance(item, HashableMPIType) else item
