"""What a store does with a mapping does not depend on when, or in which process, the mapping was registered."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import turnlog
from tests.support.logs import note, turns
from tests.support.reads import counting_rows
from turnlog.conversation import register_mapping

LINE = {"type": "acme/lines", "data": ["Hello"]}


@pytest.mark.parametrize("events", [turns(50), [note(1)] * 450], ids=["turns", "notes"])
def test_a_new_mapping_voids_no_checkpoint(any_location, mapping, events):
    with turnlog.open(any_location) as store, store.create("s") as writer:
        for first in range(0, len(events), 75):
            writer.extend(events[first : first + 75])
    register_mapping(mapping("acme/lines"))
    with turnlog.open(any_location, event_types=["acme/more"]) as store, counting_rows(store) as reads:
        store.messages("s", last=2)
        assert store.cursor("s").next_seq == len(events)
    assert reads.rows < len(events) / 2


def test_both_reads_use_a_mapping_that_came_after_the_checkpoint(any_store, any_location, mapping):
    with any_store.create("s") as writer:
        writer.extend([LINE | {"ignorable": True}] * 70)
    assert any_store.messages("s") == []
    register_mapping(mapping("acme/lines"))
    with turnlog.open(any_location) as later:
        for store in (any_store, later):
            assert store.messages("s") == store.read("s").messages()
            assert len(store.messages("s")) == 70
        with later.resume("s") as writer, pytest.raises(turnlog.InvalidEventError, match="Acme SDK"):
            writer.extend(turns(1))


@pytest.mark.slow
@pytest.mark.parametrize("can_be_sent", [True, False])
def test_a_jobs_workers_know_the_mappings(any_location, mapping, can_be_sent):
    register_mapping((mapping if can_be_sent else type("Local", (mapping,), {}))("acme/lines"))
    spawning = multiprocessing.get_context("spawn")
    with turnlog.open(any_location) as store, ProcessPoolExecutor(1, spawning) as pool:
        with store.create("s") as writer:
            writer.extend([LINE])
        assert turnlog.verify(store, executor=pool).totals == {"ok": 1}
        found = turnlog.search(store, "Hello", executor=pool)
        assert found.totals == {"matched": 1}
        assert found["s"] == turnlog.search(store, "Hello")["s"]
