"""Includes in `native/` go one way: down the layers that CMakeLists.txt lists, and in no cycle."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = re.search(r"set\(LAYERS (.*)\)", (ROOT / "CMakeLists.txt").read_text())[1].split()


def check(sources):
    """A header and the source file of its name count as one module."""
    graph = {}
    for path, text in sources.items():
        layer, module = path.partition("/")[0], path.rpartition(".")[0]
        assert layer in LAYERS, f"{path} is in no layer"
        assert not re.search(r"^(struct|class) \w+;", text, re.M), f"{path} hides a dependency"
        for header in re.findall(r'#include "(?!xla/)(.*)"', text):
            assert header in sources, f"{path} has to name {header} by its folder"
            above = LAYERS.index(header.partition("/")[0]) > LAYERS.index(layer)
            assert not above, f"{path} includes {header}, from a higher layer"
            graph.setdefault(module, set()).update({header.removesuffix(".h")} - {module})
    graphlib.TopologicalSorter(graph).prepare()


@pytest.fixture
def sources():
    files = [path for path in (ROOT / "native").rglob("*") if path.suffix in (".h", ".cc")]
    return {path.relative_to(ROOT / "native").as_posix(): path.read_text() for path in files}


def test_includes_go_one_way(sources):
    check(sources)


@pytest.mark.parametrize(
    ("path", "line", "complaint"),
    [
        ("memory/device.h", '#include "comm/communicator.h"', "higher layer"),
        ("memory/device.h", "struct Communicator;", "hides a dependency"),
        ("p2p/messages.cc", '#include "p2p/loopback.h"', "cycle"),
        ("p2p/messages.cc", '#include "../api/dispatch.h"', "by its folder"),
        ("stray.cc", "", "in no layer"),
    ],
)
def test_a_breach_is_noticed(sources, path, line, complaint):
    sources[path] = f"{sources.get(path, '')}\n{line}\n"
    with pytest.raises((AssertionError, graphlib.CycleError), match=complaint):
        check(sources)
