"""What the checks add to a call, counted through MPI's profiling interface."""

import json
import os
import shlex
import subprocess

import pytest
from jobs import run_job

# Every function with which the core sends. None has more than eight arguments.
SENDING = [
    *("Allgather", "Allgatherv", "Allreduce", "Alltoall", "Barrier", "Bcast", "Exscan", "Gather"),
    *("Iallgather", "Iallreduce", "Isend", "Reduce", "Reduce_scatter", "Scan", "Scatter"),
]
PROFILER = """
#define WORDS long a, long b, long c, long d, long e, long f, long g, long h
#define COUNT(name) long calls_##name; int (*real_##name)(WORDS); \\
  extern "C" int MPI_##name(WORDS) { return ++calls_##name, real_##name(a, b, c, d, e, f, g, h); }
"""
PROGRAM = """
import ctypes, json, sys
from mpi4py import MPI

path, *names = sys.argv[1:]
profiler, library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL), ctypes.CDLL(MPI.__file__)
for name in names:
    real = ctypes.cast(library["PMPI_" + name], ctypes.c_void_p)
    ctypes.c_void_p.in_dll(profiler, "real_" + name).value = real.value
counters = {name: ctypes.c_long.in_dll(profiler, "calls_" + name) for name in names}

import jax, rankwise as rw

@rw.jit
def laps(x):
    lap = lambda _, x: rw.allreduce(rw.bcast(rw.allgather(rw.allreduce(x))[0]))
    return jax.lax.fori_loop(0, 100, lap, x)

laps(1.0).block_until_ready()
for counter in counters.values():
    counter.value = 0
laps(1.0).block_until_ready()
print(json.dumps({name: counter.value for name, counter in counters.items() if counter.value}))
"""
OWN = {"Allgather": 100, "Allreduce": 200, "Bcast": 100}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, {}),
        ({"RANKWISE_SHM": "0"}, OWN),
        ({"RANKWISE_SHM": "0", "RANKWISE_CHECK": "1"}, {**OWN, "Iallreduce": 400}),
    ],
)
def test_a_repeating_program_sends_only_its_data(tmp_path, env, expected):
    source, profiler = tmp_path / "profiler.cc", tmp_path / "profiler.so"
    source.write_text(PROFILER + "".join(f"COUNT({name})\n" for name in SENDING))
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", profiler], check=True, timeout=120)
    job = run_job(PROGRAM, 2, env, args=[profiler, *SENDING])
    assert job.status == 0, job.stderr
    assert list(map(json.loads, job.stdout.splitlines())) == [expected] * 2
