"""The code blocks of the manual run."""

import os
import re
import sys
from pathlib import Path

import pytest
from jobs import run_command, run_job

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_python_blocks(page):
    job = run_job("\n".join(blocks(page, "python")), 2, timeout=120)
    assert job.status == 0, job.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page, "sh")], ids=lambda p: p.name
)
def test_commands(page):
    """Those of the README make the environment that runs this test."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    job = run_command(["sh", "-ec", "\n".join(blocks(page, "sh"))], {"PATH": path}, 120, cwd=ROOT)
    assert job.status == 0, job.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
