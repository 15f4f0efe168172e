"""Mistakes end the job with one report; a slow rank does not."""

import concurrent.futures
import glob
import re
import textwrap

import pytest
from jobs import run_job
from ranks_data import ASYNCHRONOUS

PRELUDE = """\
import os, signal, sys, threading, time
import jax, jax.numpy as jnp, numpy as np
import rankwise as rw
from mpi4py import MPI
r, x, raw = rw.rank(), jnp.ones(4), MPI.COMM_WORLD
"""
PATHS = [pytest.param({}, id="shm"), pytest.param({"RANKWISE_SHM": "0"}, id="mpi")]
# Far beyond the 15 seconds that a report may take, since the ranks may be slow to start.
TIMEOUT = 60


def run(body, n=2, env=None, timeout=TIMEOUT):
    """In a pattern, `@3` stands for the third line of `body`."""
    return run_job(PRELUDE + textwrap.dedent(body).strip(), n, ASYNCHRONOUS | (env or {}), timeout)


def assert_reported(job, headline, *patterns):
    assert job.status != 0, job
    assert len(re.findall(f"rankwise: {headline}", job.stderr)) == 1, job.stderr
    for pattern in patterns:
        offset = PRELUDE.count("\n")
        pattern = re.sub(r"@(\d+)", lambda line: f"job.py:{int(line[1]) + offset}", pattern)
        assert re.search(pattern, job.stderr), f"{pattern} is not in:\n{job.stderr}"


def cases(table, quick):
    """Every fault on both paths. `quick` lists those that `make test` runs."""
    return [
        pytest.param(
            *table[name],
            *path.values,
            id=f"{name}-{path.id}",
            marks=[] if (name, path.id) in quick else [pytest.mark.slow],
        )
        for name in table
        for path in PATHS
    ]


SUM = r"allreduce\(sum\) of float32\[4\]"
MISMATCHES = {
    "call": ("rw.bcast(x)", r"bcast\(root=0\) of float32\[4\]"),
    "op": ("rw.allreduce(x, 'max')", r"allreduce\(max\) of float32\[4\]"),
    "length": ("rw.allreduce(jnp.ones(5))", r"allreduce\(sum\) of float32\[5\]"),
    "dtype": ("rw.allreduce(x.astype(int))", r"allreduce\(sum\) of int32\[4\]"),
    "shape": ("rw.allreduce(x.reshape(2, 2))", r"allreduce\(sum\) of float32\[2,2\]"),
    "blocking": ("rw.wait(rw.iallreduce(x))", r"iallreduce\(sum\) of float32\[4\]"),
}


@pytest.mark.parametrize(("other", "shown", "env"), cases(MISMATCHES, [("shape", "mpi")]))
def test_ranks_disagree(other, shown, env):
    job = run(
        f"""
        rw.barrier()
        if r < 2: rw.allreduce(x)
        else: {other}
        rw.flush()
        time.sleep(100)
        """,
        3,
        env,
    )
    headline = "the ranks disagree about call 3 on the world"
    assert_reported(job, headline, f"ranks 0-1 +{SUM} +@2", f"rank 2 +{shown} +@3")


FAULTS = {
    "root": (
        "rw.bcast(x, r)",
        "the ranks disagree",
        [r"rank 0 +bcast\(root=0\).*@1", r"rank 1 +bcast\(root=1\).*@1"],
    ),
    "skipped backward pass": (
        """
        jax.grad(lambda x: rw.allreduce(jnp.ones(4) if r else x).sum())(x)
        rw.allreduce(x)
        """,
        "the ranks disagree",
        [f"rank 0 +{SUM}, backward pass +@1", f"rank 1 +{SUM} +@2", r"rw\.tie"],
    ),
    "skipped last backward pass": (
        "jax.grad(lambda x: rw.allreduce(jnp.ones(4) if r else x).sum())(x)",
        "the ranks disagree",
        [f"rank 0 +{SUM}, backward pass +@1", "rank 1 +has ended", r"rw\.tie"],
    ),
    "two backward passes": (
        """
        _, first = jax.vjp(rw.allreduce, x)
        _, second = jax.vjp(rw.bcast, x)
        (second if r else first)(x)
        """,
        "the ranks disagree",
        [f"rank 0 +{SUM}, backward pass +@1", r"rank 1 +bcast.*backward pass +@2"],
    ),
    "exception": (
        """
        if r: time.sleep(2); raise KeyError("broken")
        rw.allreduce(x).block_until_ready()
        """,
        "rank 1 has raised KeyError",
        ["Traceback", "KeyError: 'broken'", f"rank 0 +{SUM} +@2"],
    ),
    "exit": (
        """
        if r: sys.exit(0)
        rw.allreduce(x)
        """,
        "the ranks disagree",
        [f"rank 0 +{SUM} +@2", "rank 1 +has ended"],
    ),
    "exit while mpi4py waits": (
        "sys.exit(3) if r else raw.Barrier()",
        "rank 1 exited with status",
        [],
    ),
    "unequal rows in a local map": (
        """
        schedule = [("distributed", None), ("vectorized", None)]
        rw.gmap(lambda x: jax.lax.pmean(x, "i"), schedule, axis_name="i", local=True)(x[r:])
        """,
        "the ranks disagree",
        [r"rank 0 +gmap\(local=True\) over 4 rows +@2", "rank 1 .* over 3 rows"],
    ),
    "end of script": (
        "if r == 0: rw.recv(x, 1)",
        "these calls can never return",
        [
            r"rank 0 +recv\(\) of float32\[4\] +@1 +waits to receive from rank 1",
            "rank 1 +has ended",
        ],
    ),
    "two receives": (
        """
        y, _ = jax.jit(lambda x: (rw.recv(x, 1 - r), x @ x))(jnp.ones((300, 300)))
        y.block_until_ready()
        """,
        "these calls can never return",
        [r"rank 0 +recv.*@1.*from rank 1", r"rank 1 +recv.*@1.*from rank 0"],
    ),
    "two receives under a progress bar": (
        """
        import tqdm
        for _ in tqdm.trange(3, file=sys.stdout): rw.recv(x, 1 - r).block_until_ready()
        """,
        "these calls can never return",
        [r"rank 0 +recv.*@2.*from rank 1", r"rank 1 +recv.*@2.*from rank 0"],
    ),
    "two large sends": (
        """
        rw.send(jnp.ones(10**6), 1 - r, comm=raw)
        np.asarray(rw.recv(jnp.ones(10**6), 1 - r, comm=raw))
        """,
        "these calls can never return",
        [r"rank 0 +send.*@1.*send to rank 1", r"rank 1 +send.*@1.*send to rank 0"],
    ),
    "opposite order": (
        """
        comms = [rw.world().split(0), rw.world()]
        print([rw.allreduce(x, comm=comm) for comm in comms[:: 1 - 2 * r]])
        """,
        "these calls can never return",
        [f"rank 0 +{SUM} +@2 +waits for rank 1.*split off at @1", "rank 1.*@2.*the world"],
    ),
    "opposite order at first use": (
        """
        comms = [raw, raw.Dup()]
        print([rw.allreduce(x, comm=comm) for comm in comms[:: 1 - 2 * r]])
        """,
        "these calls can never return",
        [f"rank 0 +{SUM} +@2 +waits for rank 1", f"rank 1 +{SUM} +@2 +waits for rank 0"],
    ),
    "wrong tag": (
        "print(rw.sendrecv(x, dest=1 - r, source=1 - r, tag=r))",
        "these calls can never return",
        ["rank 0 +sendrecv.*@1.*from rank 1 with tag 0", "rank 0 +has not received.*with tag 1"],
    ),
    "missing tie, backwards": (
        "print(jax.grad(lambda x: (rw.recv(1.0, 0) if r else rw.send(x, 1), x)[1])(1.0))",
        "these calls can never return",
        ["rank 0 +send.*backward pass +@1", r"rw\.tie"],
    ),
    "missing tie, forwards": (
        "jax.jvp(lambda x: rw.recv(1.0, 0) if r else rw.send(x, 1), (1.0,), (1.0,))",
        "1 of the derivatives that were sent",
        ["rank 0 +send.*tangent +@1", r"rw\.tie"],
    ),
    "request never waited for": (
        "if r: rw.irecv(x, 0)",
        "a request was never waited for",
        [r"rank 1 +irecv\(\) of float32\[4\] +@1"],
    ),
    "error that nobody looks at": (
        "jax.jit(lambda x: rw.allreduce((x @ x)[r:]))(jnp.ones((200, 200)))",
        "the ranks disagree",
        [r"rank 0 +allreduce.*\[200,200\] +@1", r"rank 1 +allreduce.*\[199,200\] +@1"],
    ),
}
QUICK = [
    ("root", "shm"),
    ("exception", "shm"),
    ("exit", "shm"),
    ("two receives", "shm"),
]


@pytest.mark.parametrize(("body", "headline", "patterns", "env"), cases(FAULTS, QUICK))
def test_fault(body, headline, patterns, env):
    assert_reported(run(body, env=env), headline, *patterns)


@pytest.mark.slow
def test_a_mismatch_between_calls_that_both_came_before():
    body = """
        for step in range(200):
            rw.allreduce(jnp.ones(5) if step % 2 or (step == 150 and r == 2) else x)
        """
    job = run(body, 3, {"RANKWISE_SHM": "0"})
    assert_reported(
        job, "the ranks disagree about call 152", rf"ranks 0-1 +{SUM}", r"rank 2 .*\[5\]"
    )


@pytest.mark.slow
def test_a_mismatch_that_has_left_the_record_is_given_as_a_range():
    body = """
        @jax.jit
        def f(x):
            x = rw.wait(rw.iallreduce(x.reshape(2, 2) if r else x)).ravel()
            return jax.lax.fori_loop(0, 10**9, lambda _, x: rw.wait(rw.iallreduce(x)), x)
        f(x).block_until_ready()
        """
    job = run(body, env={"RANKWISE_SHM": "0"})
    assert_reported(job, r"the ranks disagree about one of calls [12] to \d+", "RANKWISE_CHECK=1")


@pytest.mark.ranks(3, env=[{}, {"RANKWISE_SHM": "0", "RANKWISE_CHECK": "Yes"}])
def test_a_checked_mismatch_is_an_exception_that_can_be_caught():
    import jax
    import jax.numpy as jnp

    import rankwise as rw

    for call in (
        lambda: rw.bcast(1.0, rw.rank()),
        lambda: rw.allreduce(jnp.ones(10**5 * rw.rank())),
    ):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)rank 0 .*rank 1 .*rank 2 "):
            call().block_until_ready()
        assert rw.allreduce(1) == 3


@pytest.mark.slow
def test_cotangents_that_would_be_swapped_are_refused():
    body = """
        def f(x):
            if r: return rw.recv(x, 0) + 2 * rw.recv(x, 0)
            first, second = rw.isend(x, 1), rw.isend(10 * x, 1)
            rw.wait(second)
            rw.wait(first)
            return x
        print(jax.grad(f)(1.0))
        """
    assert_reported(run(body), "rank 0 has raised", "cotangents would be swapped")


@pytest.mark.parametrize(
    "how",
    ["os.kill(os.getpid(), signal.SIGKILL)", pytest.param("os._exit(0)", marks=pytest.mark.slow)],
)
def test_a_killed_rank_ends_the_job_and_leaves_no_shared_memory(how):
    body = f"""
        print(*[w for w in open("/proc/self/maps").read().split() if "/dev/shm/" in w], flush=True)
        rw.barrier()
        if r: {how}
        rw.barrier()
        """
    job = run(body)
    assert job.status != 0 and "/dev/shm/rankwise-" in job.stdout
    assert not set(job.stdout.split()) & set(glob.glob("/dev/shm/*"))


# Each of these waits well beyond the 4 seconds after which a hang is reported.
INNOCENT = {
    "a slow rank, and one inside mpi4py": """
        if r == 0: time.sleep(6)
        if r < 2: raw.sendrecv(None, 1 - r)
        rw.barrier()
        """,
    "mpi4py ends the wait": """
        y, _ = jax.jit(lambda m: (rw.recv(x, (r + 1) % 3, comm=raw), m @ m))(jnp.ones((300, 300)))
        threading.Event().wait(6)
        raw.Send(np.ones(4, np.float32), (r - 1) % 3)
        y.block_until_ready()
        """,
    "another thread ends the wait": """
        if r == 0: threading.Timer(6, rw.send, (x, 1)).start()
        rw.recv(x, (r - 1) % 3).block_until_ready()
        if r: rw.send(x, (r + 1) % 3)
        """,
    "a rank computes before its call": """
        def work(x):
            time.sleep(6 * (r == 1))
            return x
        y = jax.jit(lambda x: rw.allreduce(jax.pure_callback(work, x, x)))(x)
        y.block_until_ready()
        """,
    "the others have ended": """
        part = rw.world().split(r > 0)
        if r == 1: time.sleep(6)
        rw.barrier(comm=part)
        """,
}


@pytest.mark.slow
@pytest.mark.parametrize("env", PATHS)
def test_no_false_alarm(env):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        jobs = pool.map(lambda body: run(body, 3, env, timeout=90), INNOCENT.values())
    for name, job in zip(INNOCENT, jobs, strict=True):
        assert (job.status, job.stderr) == (0, ""), name


@pytest.mark.slow
def test_a_long_wait_gets_one_warning():
    body = """
        for _ in range(2):
            time.sleep(3 * r)
            rw.barrier()
        """
    job = run(body, env={"_RANKWISE_WARN_AFTER": "1"})
    assert job.status == 0
    assert (
        len(re.findall(r"warning.*\n +rank 0 +barrier.*job.py:8 +waits for rank 1", job.stderr))
        == 1
    )


@pytest.mark.slow
def test_the_timeout_ends_a_slow_job():
    job = run("time.sleep(100 * r); rw.barrier()", env={"RANKWISE_TIMEOUT": "1.5"})
    assert_reported(
        job, "a call has waited for RANKWISE_TIMEOUT=1.5", "rank 0 +barrier.*@1 +waits for rank 1"
    )


@pytest.mark.parametrize("ending", ["", pytest.param("MPI.Finalize()", marks=pytest.mark.slow)])
def test_pending_work_completes_before_mpi_ends(ending):
    body = f"""
        def late(x): rw.send(jax.lax.fori_loop(0, 300, lambda _, x: x @ x, x), 1, comm=raw)
        thread = threading.Thread(target=jax.jit(late), args=[jnp.eye(300)])
        if r == 0: thread.start(); thread.join()
        if r == 1: print(rw.recv(jnp.eye(300), 0, comm=raw).sum())
        {ending}
        """
    assert run(body) == (0, "300.0\n", "")
