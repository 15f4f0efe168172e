"""Ends a forked child of a rank before the exit handlers of JAX and mpi4py, which crash or hang.

Python gives an exit handler no status, so that is taken from the exception that ends the program.
"""

import contextlib
import dis
import gc
import io
import os
import sys
from types import FrameType
from typing import NoReturn

_status = 0


def watch_exit_status() -> None:
    """Runs in the child, just after the fork."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_globals.get("__name__") == "multiprocessing.popen_fork":
            return  # Its workers end by `os._exit`, and so need not pay for tracing.
    # Only the outermost frame is traced.
    frame.f_trace, frame.f_trace_lines = _trace, False
    if sys.gettrace() is None:
        sys.settrace(lambda *_: None)


def _trace(frame: FrameType, event: str, argument: object) -> object:
    global _status
    if event == "exception" and isinstance(argument, tuple):
        code = argument[1].code if isinstance(argument[1], SystemExit) else 1
        _status = code % 256 if isinstance(code, int) else int(code is not None)
    elif event == "return" and "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
        _status = 0  # Any exception was caught.
    return _trace


def exit_now() -> NoReturn:
    """From an exit handler. Open files are flushed, as Python would have done."""
    for item in gc.get_objects():
        if issubclass(type(item), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(OSError, ValueError):
                item.flush()
    os._exit(_status)
