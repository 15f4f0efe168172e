"""Importing mpi4jax is not collective, and a job is monitored as soon as it can be."""

import concurrent.futures
import textwrap

import pytest
from jobs import rankwise_command, run_command, run_job

from rankwise._env import job_files, roll_call

# Without the folder of `rankwise run`, as under any other launcher.
PLAIN = f"""
import os
os.environ.pop("{job_files.FOLDER}", None)
from mpi4py import MPI
world, r = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
"""


def plain_job(source, **env):
    return run_job(PLAIN + textwrap.dedent(source), 2, {"RANKWISE_MPI4JAX": "notoken", **env})


@pytest.mark.parametrize("late", [False, True])
def test_all_ranks_get_the_same_result_of_the_roll_call(late, tmp_path, monkeypatch):
    monkeypatch.setenv(job_files.FOLDER, str(tmp_path))
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    roll_call.answer()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(roll_call.all_present, 2, 0 if late else 60)
        if late:
            first.result()
        monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
        roll_call.answer()
        assert roll_call.all_present(2, 60) == first.result() == (not late)


def test_a_host_without_the_folder_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setenv(job_files.FOLDER, str(tmp_path / "elsewhere"))
    assert not roll_call.all_present(2, float("inf"))


@pytest.mark.slow
def test_only_some_ranks_import_it():
    source = """
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    part = world.Split(world.rank > 0)
    if world.rank > 0:
        import jax, mpi4jax
        total = jax.jit(lambda x: mpi4jax.allreduce(x, MPI.SUM, comm=part))(world.rank)
        assert "/dev/shm/rankwise-" in open("/proc/self/maps").read()
        world.send(int(total), 0)
    else:
        print(world.recv(), world.recv())
    world.Barrier()
    """
    job = run_job(source, 3, {"RANKWISE_MPI4JAX": "notoken"})
    assert (job.status, job.stdout) == (0, "3 3\n"), job.stderr


@pytest.mark.slow
def test_a_script_under_mpi4py_futures(tmp_path):
    source = """
    import mpi4jax
    from mpi4py import MPI, futures
    def work(x):
        return int(mpi4jax.allreduce(x, MPI.SUM, comm=MPI.COMM_SELF)) + MPI.COMM_WORLD.rank
    if __name__ == "__main__":
        with futures.MPIPoolExecutor() as pool:
            print(list(pool.map(work, [10, 20])))
    """
    (tmp_path / "job.py").write_text(PLAIN + textwrap.dedent(source))
    command = rankwise_command("run", "-n", 2, "-m", "mpi4py.futures", tmp_path / "job.py")
    job = run_command(command, {"RANKWISE_MPI4JAX": "notoken"})
    assert (job.status, job.stdout) == (0, "[11, 21]\n"), job.stderr


@pytest.mark.slow
def test_the_default_communicator_is_made_by_its_first_use():
    """Rank 0 makes it in `import rankwise`, so late that rank 1 says what it waits for."""
    source = """
    import jax, time
    if r == 0:
        time.sleep(world.recv())
        import rankwise
    import mpi4jax, rankwise as rw
    assert (rw.rank(), rw.size()) == (r, 2)
    if r == 1:
        world.send(1.5, 0)
    print(jax.jit(lambda x: mpi4jax.allreduce(x, MPI.SUM))(r + 1))
    """
    job = plain_job(source, _RANKWISE_WARN_AFTER=1)
    assert (job.status, job.stdout) == (0, "3\n3\n"), job.stderr
    assert "in the first use of the default communicator" in job.stderr


@pytest.mark.slow
def test_the_monitor_starts_with_a_collective_of_all_ranks():
    source = """
    import jax, mpi4jax
    backwards = world.Split(0, -r)
    assert jax.jit(lambda x: mpi4jax.allreduce(x, MPI.SUM, comm=backwards))(1) == 2
    mpi4jax.recv(0.0, 1 - r, tag=5 + r, comm=world).block_until_ready()
    """
    job = plain_job(source)
    assert job.status != 0 and "these calls can never return" in job.stderr, job.stderr
    assert "from rank 1 with tag 5" in job.stderr and "from rank 0 with tag 6" in job.stderr


@pytest.mark.slow
def test_an_exception_ends_a_job_that_has_no_monitor():
    source = """
    if r == 1:
        import mpi4jax
        raise KeyError("here")
    world.Barrier()
    """
    job = plain_job(source)
    assert job.status != 0 and "rank 1 has raised KeyError" in job.stderr, job.stderr
