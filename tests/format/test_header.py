"""The verdict on a header line."""

import pytest

import turnlog
from tests.format.cases import each
from tests.format.logs import GONE, Log, line, present, put
from tests.support import harness
from turnlog.format.header import inspect_header


def header(stored_as, **members):
    return stored_as, present(Log(stored_as).header | members)


FULL = {"cwd": "/w", "parentSession": "", "origin": "subagent", "delegationDepth": 2, "agentPreset": "code"}
STATUSES = {
    "v4": (header(4), "current", None),
    "v4 with everything": (header(4, isSeeded=True, **FULL), "current", None),
    "v3": (header(3, **FULL), "migration-required", None),
    "v2": (header(2, **FULL), "migration-required", None),
    "v1 with a cut": (header(1, seedLength=7), "migration-required", None),
    "v0 with a cut of 0": (header(0, seedLength=0), "migration-required", None),
    "v5": (header(5), "unsupported", "v5.*up to v4.*newer harness. Upgrade"),
    "v5 in a new layout": (header(5, type=GONE, createdAt="today", shards=2), "unsupported", "newer harness"),
    "no version": (header(4, version=GONE), "malformed", "no format version"),
    "version true": (header(1, version=True), "malformed", "no format version"),
    "version -1": (header(0, version=-1), "malformed", "no format version"),
    "version as text": (header(4, version="4"), "malformed", "no format version"),
    "another type": (header(4, type="log"), "malformed", "has type 'log'"),
    "an unknown key": (header(3, note=1), "malformed", "unknown key 'note'"),
    "an origin that is no string": (header(4, origin=1), "malformed", "origin 1"),
    "a side conversation in v3": (header(3, origin="side"), "malformed", "origin 'side'"),
    "a cut in v4": (header(4, seedLength=1), "malformed", "unknown key 'seedLength'"),
    "a seed flag in v0": (header(0, isSeeded=False), "malformed", "unknown key 'isSeeded'"),
    "no seed flag in v2": (header(2, isSeeded=GONE), "malformed", "lacks isSeeded"),
    "no depth": (header(0, delegationDepth=GONE), "malformed", "lacks delegationDepth"),
    "a relative cwd": (header(4, cwd="w"), "malformed", "absolute path"),
    "a null parent": (header(4, parentSession=None), "malformed", "parentSession None"),
    "another origin": (header(3, origin="fork"), "malformed", "origin 'fork'"),
    "a time past 2^53": (header(4, createdAt=2**53), "malformed", "createdAt"),
}


@each(STATUSES)
def test_a_header_has_a_status(name):
    (_, members), status, reason = STATUSES[name]
    found = inspect_header(line(members))
    assert found.status == status
    if reason is None:
        assert found.require().is_seeded == ("seedLength" in members or members.get("isSeeded", False))
    else:
        with pytest.raises(
            turnlog.UnsupportedFormatError if status == "unsupported" else turnlog.CorruptLogError, match=reason
        ):
            found.require()


@pytest.mark.parametrize(
    ("first_line", "reason"),
    [
        (b"", "no complete header line"),
        (bytes(Log())[:-1], "no complete header line"),
        (b"[4]\n", "not a session header"),
        (b'{"version":NaN}\n', "not JSON"),
        (b'{"version":4,"id":"\xe9"}\n', "not JSON in UTF-8"),
        (bytes(Log()).decode().encode("utf-16"), "UTF-16"),
        (bytes(Log()).replace(b"\n", b"\r") * 2, "CR alone"),
        (b"[" * 10_000 + b"\n", "nested deeper"),
        (bytes(Log(4, "")), "non-empty string"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_line_that_is_no_header_is_malformed(first_line, reason):
    found = inspect_header(first_line)
    assert (found.status, reason in found.reason) == ("malformed", True)


def test_a_cwd_of_another_system_is_read():
    assert inspect_header(bytes(Log(cwd="C:\\w"))).require().cwd == "C:\\w"


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_lists_the_same(tmp_path):
    for name, ((version, members), _, _) in STATUSES.items():
        log = Log(version)
        log.header = members | {"id": name}
        put(tmp_path, log)
    with turnlog.open(tmp_path) as store:
        ours = {info.id: (info.status, info.header.to_dict()) for info in store.list() if info.header}
    assert ours == {name: (it["formatStatus"], it["header"]) for name, it in harness.listing(tmp_path).items()}


@pytest.mark.parametrize("key", ["seedLength", "sandboxMode", "approvalPolicy"])
def test_a_retired_key_is_damage_even_beside_a_newer_one(key):
    found = inspect_header(bytes(Log(note=1, **{key: 1})))
    assert (found.status, key in found.reason) == ("malformed", True)
