"""Runs the whole jobs of a test module ahead of their tests, a few at once.

Such a job mostly starts, sleeps or ends. A module imports both fixtures, and gives `job` a function
that runs one: `@with_job(run_job, source, 2)`.
"""

import concurrent.futures
import functools

import pytest

AT_ONCE = 3


def job_case(name, function, *args, quick=False, then=()):
    """For `parametrize(("job", ...), cases, indirect=["job"])`. `then` are the other values."""
    marks = [] if quick else [pytest.mark.slow]
    return pytest.param(functools.partial(function, *args), *then, id=name, marks=marks)


def with_job(function, *args):
    case = job_case("job", function, *args, quick=True)
    return pytest.mark.parametrize("job", [case], indirect=True)


@pytest.fixture(scope="module")
def jobs_ahead(request):
    """Of the tests that are selected."""
    items = [item for item in request.session.items if item.path == request.path]
    pool = concurrent.futures.ThreadPoolExecutor(AT_ONCE)
    yield {
        item.nodeid: pool.submit(item.callspec.params["job"])
        for item in items
        if "job" in item.fixturenames
    }
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def job(request, jobs_ahead):
    return jobs_ahead[request.node.nodeid].result()
