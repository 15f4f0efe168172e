"""Python gets the core's numbers by name, and refuses a core whose names or layouts differ."""

import copy
import runpy

import pytest

from rankwise._core import native, schema


@pytest.fixture
def core(monkeypatch):
    """What the core says of itself, to be edited as if it had been built from other source."""
    sections = copy.deepcopy(schema._sections())
    monkeypatch.setattr(schema, "_sections", lambda: sections)
    return sections


def load():
    return runpy.run_path(native.__file__)


def test_the_order_of_kinds_and_the_values_of_flags_are_the_cores(core):
    core["Kind"] = dict(zip(core["Kind"], reversed(core["Kind"].values()), strict=True))
    core["constants"]["Unlogged"] = "1024"
    loaded = load()
    assert loaded["UNLOGGED"] == 1024
    for kind in loaded["Kind"]:
        own = native.Kind[kind.name]
        assert kind == len(native.Kind) - 1 - own
        assert (kind.is_collective, kind.is_reduction) == (own.is_collective, own.is_reduction)


def test_the_traits_of_kinds():
    kind = native.Kind
    assert kind.IALLREDUCE.is_collective and kind.IALLREDUCE.is_reduction
    assert kind.PERMUTE.is_collective and not kind.PERMUTE.is_reduction
    assert not kind.HOLD.is_collective and not kind.SENDRECV.is_collective


@pytest.mark.parametrize(
    ("section", "name", "value", "complaint"),
    [
        ("Kind", "NeighborAlltoall", "99", "NEIGHBOR_ALLTOALL in Kind"),
        ("Kind", "ReduceScatter", None, "no REDUCE_SCATTER in Kind"),
        ("Phase", "Sleeping", "9", "SLEEPING in Phase"),
        ("constants", "Unlogged", None, "no UNLOGGED"),
        ("fields", "HistoryEntry", "int64_t digest, number, signature_hash, site;", "HistoryEntry"),
        ("fields", "Abi", "int64_t handle_bytes;", "Abi has the fields"),
        ("bytes", "CallHeader", "80", "CallHeader do not have 8 bytes"),
    ],
)
def test_drift_stops_the_import(core, section, name, value, complaint):
    if value is None:
        del core[section][name]
    else:
        core[section][name] = value
    with pytest.raises(ImportError, match=f"{complaint}.*Install the package again"):
        load()


def test_a_core_that_lacks_a_function_is_refused():
    with pytest.raises(ImportError, match="no function rw_teleport"):
        schema.function("rw_teleport")
