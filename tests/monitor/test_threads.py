"""Which waits count as blocked for good: the system call decides, and never the source text."""

import multiprocessing
import os
import queue
import select
import sys
import threading
import time

import pytest

from rankwise._monitor.threads import State, state_of

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not os.path.exists("/proc/self/syscall"), reason="needs Linux"
)


def waits():
    event, items, shared = threading.Event(), queue.Queue(), multiprocessing.Event()
    lock, (reader, writer) = threading.Lock(), multiprocessing.Pipe()
    lock.acquire()
    take = lock.acquire
    return {
        "event": (event.wait, event.set, State.ON_LOCK),
        "queue": (items.get, lambda: items.put(1), State.ON_LOCK),
        "timed event": (lambda: event.wait(60), event.set, State.FREE),
        "timed lock by another name": (lambda: take(timeout=60), lock.release, State.FREE),
        "event of another process": (shared.wait, shared.set, State.FREE),
        "pipe": (lambda: select.select([reader], [], []), lambda: writer.send(1), State.FREE),
    }


@pytest.mark.parametrize("name", waits())
def test_the_state_of_a_waiting_thread(name):
    wait, wake, expected = waits()[name]
    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    try:
        # Two equal readings, with the GIL free between them, show that it has come to rest.
        before, now = None, "running"
        while now != before or now.startswith("running"):
            time.sleep(0.02)
            with open(f"/proc/self/task/{thread.native_id}/syscall") as file:
                before, now = now, file.read()
        assert state_of(thread.native_id) == expected
    finally:
        wake()
        thread.join(60)
