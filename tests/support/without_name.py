"""For each argument, imports rankwise while JAX lacks that private name, and runs its checks.

JAX uses the name itself, so it is hidden from rankwise's lookups alone.
"""

import json
import multiprocessing
import os
import pkgutil
import sys

import jax  # noqa: F401  Loaded once, before the forks.


def without(name):
    plain = pkgutil.resolve_name

    def resolve_name(wanted):
        if f"{wanted}.".startswith(f"jax._src.{name}."):
            raise AttributeError(f"there is no {wanted}")
        return plain(wanted)

    pkgutil.resolve_name = resolve_name
    from rankwise._cli import behaviours
    from rankwise._jax.patches import PATCHES

    return name, ([key for key, patch in PATCHES.items() if patch.cause], list(behaviours.run()))


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(os.cpu_count(), maxtasksperchild=1) as pool:
        for outcome in pool.imap(without, sys.argv[1:]):
            print(json.dumps(outcome))
