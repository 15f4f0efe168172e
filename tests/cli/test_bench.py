"""`rankwise bench` reports what it was asked for. How fast that is, no test judges."""

import json

import pytest
from jobs import rankwise_command, run_command

QUICK = ["--seconds", "0.002"]


def test_it_starts_its_own_ranks_and_prints_json():
    words = ["--json", "--calls", "allreduce", "shift", "--sizes", "8", "1KiB", *QUICK]
    job = run_command(rankwise_command("bench", *words), timeout=120)
    assert job.status == 0, job.stderr
    report = json.loads(job.stdout)
    assert (report["ranks"], report["hosts"], report["shared_memory"]) == (2, 1, True)
    measured = [(result["call"], result["bytes"]) for result in report["results"]]
    assert measured == [("allreduce", 8), ("allreduce", 1024), ("shift", 8), ("shift", 1024)]
    for result in report["results"]:
        assert result["seconds"] > 0
        assert result["bytes_per_second"] * result["seconds"] == pytest.approx(result["bytes"])
    progress = [line.split()[0] for line in job.stderr.splitlines() if "%" in line]
    assert progress == ["25%", "50%", "75%", "100%"]


@pytest.mark.slow
def test_it_uses_the_ranks_of_a_launcher():
    bench = ["-m", "rankwise", "bench", "--calls", "bcast", "--sizes", "2K", *QUICK]
    job = run_command(rankwise_command("run", "-n", 3, *bench), {"RANKWISE_SHM": "0"}, 120)
    assert job.status == 0, job.stderr
    assert job.stdout.count("3 ranks on 1 host(s), through the MPI library") == 1
    assert job.stdout.splitlines()[-1].split()[:4] == ["100%", "bcast", "2", "KiB"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["-n", "1"], "nothing to measure on 1 rank"),
        (["--sizes", "6"], "'6' is not a size"),
        (["--sizes", "big"], "'big' is not a size"),
        (["--seconds", "nan"], "--seconds nan is no time"),
    ],
)
def test_bad_options_are_refused(words, complaint):
    job = run_command(rankwise_command("bench", *words))
    assert job.status == 2
    assert complaint in job.stderr
