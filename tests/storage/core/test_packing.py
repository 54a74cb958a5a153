"""The events of a large session refer to compressed text, and behave like any others."""

import copy
import pickle
import random
import tracemalloc

import pytest

import turnlog
from tests.support import logs
from turnlog.core import packing


@pytest.fixture(autouse=True)
def pack_early(monkeypatch):
    monkeypatch.setattr(packing, "PLAIN_BYTES", 10_000)


@pytest.fixture
def zstd_store(tmp_path):
    with turnlog.open(f"zstd://{tmp_path}") as store:
        yield store


def plant_large(store, version, respell=lambda rows: rows):
    logs.plant(store, "s", version, [])
    rows = logs.rows(logs.turns(150, version=version, says="lentils " * 5000)).splitlines(keepends=True)
    for start in range(0, len(rows), 100):
        logs.grow(store, "s", respell(b"".join(rows[start : start + 100])))


def plain_events(store):
    with store._sessions.open("s") as log:
        return list(log.events())


@pytest.mark.parametrize("version", [0, 4])
def test_a_large_session_keeps_a_fraction_of_its_lines_in_memory(zstd_store, version):
    store = zstd_store
    plant_large(store, version)
    size = sum(len(event.line) for event in plain_events(store))
    tracemalloc.start()
    try:
        events = store.read("s").events
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(events) >= 1350
    assert held < size / 3


@pytest.mark.parametrize("version", [0, 4])
def test_every_line_is_the_same_in_any_order_and_after_the_session_is_deleted(any_store, version):
    plant_large(any_store, version)
    expected, session = plain_events(any_store), any_store.read("s")
    any_store.delete("s")
    assert [event.line for event in session.events] == [event.line for event in expected]
    for seq in random.Random(1).sample(range(len(expected)), 50):
        assert session.events[seq].line == expected[seq].line
    assert session.messages() == session.messages()  # The second call decodes the lines.


def test_lines_that_reading_has_tidied_are_not_looked_for_in_the_stored_text(zstd_store):
    store = zstd_store
    plant_large(store, 4, lambda rows: rows.replace(b'"active":false}}\n', b'"active":false}} \r\n\n'))
    assert [event.line for event in store.read("s").events] == [event.line for event in plain_events(store)]


def test_a_packed_event_is_pickled_and_copied_with_only_its_own_line(zstd_store):
    plant_large(zstd_store, 4)
    event = next(event for event in reversed(zstd_store.read("s").events) if event.type == "user/message")
    assert type(event._line) is not bytes
    assert len(pickle.dumps(event)) < len(event.line) + 200
    assert pickle.loads(pickle.dumps(event)) == copy.deepcopy(event) == copy.copy(event) == event
