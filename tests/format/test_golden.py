"""A log of each version, and what it reads as. The logs pin released behaviour, so they never change."""

import json
from pathlib import Path

import pytest

import turnlog
from tests.format.logs import LATER_TYPES, Log, answer, content_of, keep, put
from tests.support import harness
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.v0.payloads import PAYLOADS as V0_PAYLOADS
from turnlog.format.v2.payloads import PAYLOADS as V2_PAYLOADS
from turnlog.format.v3.codec import VOCABULARY as V3_TYPES
from turnlog.format.v4.event_types import KNOWN_TYPES

GOLDEN = Path(__file__).with_name("golden")
TYPES = [set(V0_PAYLOADS), set(V0_PAYLOADS), set(V2_PAYLOADS), V3_TYPES, KNOWN_TYPES - LATER_TYPES]

each_version = pytest.mark.parametrize("version", range(CURRENT_VERSION + 1))


def golden(version):
    log = Log(version)
    log.header, *log.rows = map(json.loads, (GOLDEN / f"v{version}.jsonl").read_bytes().splitlines())
    return log


def expected(version):
    return content_of(json.loads((GOLDEN / f"v{version}.expected.json").read_bytes()))


@pytest.mark.slow
@each_version
def test_a_golden_log_reads_as_expected_before_and_after_its_upgrade(store, version):
    keep(store, golden(version))
    session = store.read("s", recovery="strict")
    assert (content_of(answer(session)), session.stored_version) == (expected(version), version)
    assert tuple(store.events("s")) == session.events
    assert content_of(answer(store.read("s", validation="transformed"))) == expected(version)

    store.upgrade("s")
    session = store.read("s")
    assert (content_of(answer(session)), session.stored_version) == (expected(version), CURRENT_VERSION)


@each_version
def test_a_golden_log_has_every_type_of_its_version(version):
    assert {row["type"] for row in golden(version).rows} >= TYPES[version]


@pytest.mark.slow
@harness.needs_harness
@each_version
def test_the_harness_gives_the_same(tmp_path, version):
    put(tmp_path, golden(version))
    assert content_of(harness.read(tmp_path)["s"]) == expected(version)


BOM = b"\xef\xbb\xbf"
EDITOR_FORMS = {
    "CRLF": (lambda stored: stored.replace(b"\n", b"\r\n"), []),
    "indented": (lambda stored: b" " + stored[:-1].replace(b"\n", b" \n\t") + b"\n", []),
    "byte-order mark": (lambda stored: BOM + stored, ["a byte-order mark"]),
    "blank lines": (lambda stored: b"\n" + stored.replace(b"\n", b"\n \n"), ["a blank line"]),
    "all at once": (lambda stored: BOM + stored.replace(b"\n", b"\r\n\r\n"), ["a blank line", "a byte-order mark"]),
}


@each_version
@pytest.mark.parametrize("form", EDITOR_FORMS)
def test_what_an_editor_does_to_a_log_changes_nothing(tmp_path, version, form):
    save, departures = EDITOR_FORMS[form]
    log = golden(version)
    put(tmp_path, log, save(bytes(log)))
    with turnlog.open(tmp_path) as store:
        assert content_of(answer(store.read("s", recovery="strict"))) == expected(version)
        with store._sessions.open("s") as opened:
            opened.restoration.check(opened.reader.blocks())
            assert opened.departures == departures
