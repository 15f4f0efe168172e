"""Keeps a waiting call from blocking the programs of other threads.

XLA's CPU client runs a program in the calling thread if it is tiny and its arguments are ready.
All others go through one queue into a pool of threads, and a call that waits holds up both.
"""

import os
import sys

import jax


def dispatch_inline_on_one_core() -> None:
    """A pool of one thread overlaps nothing, costs a hand-over, and a single call can block it.

    This takes effect only before JAX's first computation, and the user may undo it until then.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    if (os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or str(cores)) == "1":
        jax.config.update("jax_cpu_enable_async_dispatch", False)
