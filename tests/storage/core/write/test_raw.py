"""The writer for harnesses that make their own rows."""

import pytest

import turnlog
from tests.support.attachments import add_turn, has, image_block, png, put_unheld, turn_with
from tests.support.logs import files, note, plant, plant_old, rows, stored, turn, turns, types
from turnlog.core.follow.state import CHECKPOINT_ROWS

HEADER = {"version": 4, "id": "s", "createdAt": 1, "cwd": "/work", "isSeeded": False}
UNKNOWN = {"type": "acme/unknown", "data": "a secret"}
MARKER = {"type": "session/end-seed", "data": {}}


def stored_rows(store):
    return stored(store, "s").partition(b"\n")[2]


def nested(depth):
    return b'{"type":"plugin:deep","seq":0,"time":1,"ignorable":true,"data":' + b"[" * depth + b"]" * depth + b"}\n"


def test_rows_are_stored_as_they_are(any_store):
    first, second = rows(turn(1)), b'{"seq": 10, "type": "session/end-seed",  "time": 7, "data": {}}\n'
    with any_store.create_raw(HEADER) as writer:
        writer.append(first)
        writer.check_lock()
        writer.append(second)
        assert (writer.next_seq, writer.broken_rule, repr(writer)) == (11, None, "RawWriter(id='s', next_seq=11)")
    assert stored_rows(any_store) == first + second
    assert any_store.read("s").header.to_dict() == HEADER | {"delegationDepth": 0}


def test_a_session_comes_into_being_with_its_first_batch(store):
    with store.create_raw(HEADER):
        assert store.list() == []
    with store.create_raw(HEADER) as writer:
        writer.append(b"")
        assert store.read("s").events == ()
    with pytest.raises(turnlog.SessionExistsError):
        store.create_raw(HEADER)


@pytest.mark.parametrize("change", [{"version": 3}, {"version": 5}, {"seedLength": 1}, {"id": ""}, {"cwd": object()}])
def test_a_wrong_header_is_refused(store, change):
    with pytest.raises(turnlog.InvalidEventError, match="no session was created"):
        store.create_raw(HEADER | change)


@pytest.mark.parametrize(
    "wrong",
    [
        rows([note(1)], 3),
        rows([note(1)], 1),
        rows([note(1) | {"time": "now"}], 2),
        b"{no}\n",
        b"\n",
        rows([note(1)], 2)[:-1],
    ],
)
def test_a_wrong_envelope_or_position_refuses_the_batch_and_the_writer_goes_on(store, wrong):
    with store.create_raw(HEADER) as writer:
        writer.append(rows([note(0)]))
        with pytest.raises(turnlog.InvalidEventError, match="seq 2"):
            writer.append(rows([note(1)], 1) + wrong)
        writer.append(rows([note(2)], 1))
    assert [event.data for event in store.events("s")] == [0, 2]


def test_a_seeded_session_is_created_with_its_fork_point(store):
    with store.create_raw(HEADER | {"isSeeded": True, "parentSession": "p"}) as writer:
        writer.append(rows([*turn(1), MARKER | {"data": {"inherited": True}}]))
    assert store.read("s").seed_length == store._backend.stat("s").fork.seed_length == 10


@pytest.mark.parametrize("version", [0, 4])
def test_opening_gives_every_event_once_upgrades_and_adds_nothing(store, version):
    plant(store, "s", version, turns(2, version=version)[:-3])
    before, seen = store.read("s").events, []
    with store.open_raw("s", on_event=seen.append) as writer:
        assert writer.next_seq == len(before)
        with pytest.raises(turnlog.SessionLockedError):
            store.open_raw("s")
    assert tuple(seen) == store.read("s").events == before
    assert (store.stat("s").stored_version, len(store.backups("s"))) == (4, version == 0)


@pytest.mark.parametrize("events", [turn(1), [UNKNOWN]], ids=["sound", "broken"])
def test_opening_cuts_a_torn_tail(tmp_path, events):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        plant(store, "s", 4, events)
        with open(store.stat("s").location, "ab") as log:
            log.write(b'{"type":"tu')
        with store.open_raw("s", strict=False) as writer:
            writer.append(rows([note(1)], len(events)))
        assert stored_rows(store) == rows([*events, note(1)])


@pytest.mark.slow
def test_checkpoints_and_the_time_of_the_last_event_are_kept_current(store):
    with store.create_raw(HEADER) as writer:
        checkpoints = set()
        for seq in range(3 * CHECKPOINT_ROWS):
            writer.append(rows([note(seq)], seq))
            checkpoints.add(store._backend.checkpoints.load("s"))
    assert len(checkpoints - {None}) >= 2
    assert store._backend.stat("s").last_active == (
        1000 + seq if getattr(store._backend.index, "keeps_last_active", False) else None
    )
    with turnlog.open(store.settings.url) as other:
        assert other._cache.at_end_if_cheap(other._backend.stat("s")).next_seq == seq + 1


@pytest.mark.parametrize("sound", [0, 2 * CHECKPOINT_ROWS])
def test_a_broken_rule_is_stored_and_reported_once_and_ends_the_checkpoints(store, sound, caplog):
    events = [*[note(0)] * sound, UNKNOWN, *[note(1)] * (2 * CHECKPOINT_ROWS), UNKNOWN]
    with store.create_raw(HEADER) as writer:
        if sound:
            writer.append(rows(events[:sound]))
        checkpoint = store._backend.checkpoints.load("s") if sound else None
        for seq in range(sound, len(events), 16):
            writer.append(rows(events[seq : seq + 16], seq))
        assert f"seq {sound} ('acme/unknown') cannot be read" in writer.broken_rule
    [message] = caplog.messages
    assert f"seq {sound} " in message and "secret" not in message
    assert (stored_rows(store), store._backend.checkpoints.load("s")) == (rows(events), checkpoint)
    assert store.find()[0].last_active == 1000 + len(events) - 1
    for refuses in (store.read, store.messages, store.resume, store.open_raw):
        with pytest.raises(turnlog.UnsupportedFormatError):
            refuses("s")
    store.repair("s", apply=True, ignore_types=["acme/*"])
    assert len(store.read("s").events) == len(events)


def test_a_rule_that_the_next_batch_meets_is_not_reported_and_no_checkpoint_vouches_for_it_before(store, caplog):
    died = [
        {"type": "turn/start", "data": {"turn": 1}},
        {"type": "compaction/start", "data": {"compactionId": "c", "turn": 1}},
    ]
    closers = [
        {"type": "turn/end", "data": {"turn": 1, "reason": {"kind": "interrupted"}}},
        *[note(0)] * CHECKPOINT_ROWS,
    ]
    with store.create_raw(HEADER) as writer:
        writer.append(rows(died))
        writer.append(rows(closers, 2))
        assert store._backend.checkpoints.load("s") is None
        writer.append(rows([MARKER], writer.next_seq))
        assert store._backend.checkpoints.load("s") is not None
    assert (caplog.messages, types(store.read("s").events)[-1]) == ([], "session/end-seed")

    with store.create_raw(HEADER | {"id": "unfinished"}) as writer:
        writer.append(rows([*died, *closers]))
    assert "while a compaction is open" in writer.broken_rule


@pytest.mark.parametrize("depth", [300, 5000])
def test_a_row_that_is_nested_too_deeply_to_read_is_still_stored(store, depth):
    with store.create_raw(HEADER) as writer:
        writer.append(nested(depth))
        assert "nested deeper" in writer.broken_rule
    with store.open_raw("s", strict=False) as writer:
        assert writer.next_seq == 1
    assert stored_rows(store) == nested(depth)


@pytest.mark.parametrize("first", [note(0), UNKNOWN], ids=["sound", "broken"])
@pytest.mark.parametrize("length", [2, 3, 4])
def test_resending_stores_only_what_the_log_lacks(store, first, length):
    events = [first, note(1), note(2), note(3)]
    plant(store, "s", 4, events[:length])
    with store.open_raw("s", strict=False) as writer:
        writer.resend(rows(events[1:], 1), at=1)
    assert stored_rows(store) == rows(events)


@pytest.mark.parametrize(("events", "at"), [([note("other"), note(2)], 1), ([note(0)], 0), ([note(3)], 3)])
def test_resending_notices_a_log_that_someone_else_has_changed(store, events, at):
    plant(store, "s", 4, [note(0), note(1)])
    with store.open_raw("s") as writer:
        with pytest.raises(turnlog.WriteConflictError):
            writer.resend(rows(events, at), at=at)
        with pytest.raises(turnlog.BackendError, match="failed earlier"):
            writer.append(rows([note(2)], 2))
    assert stored_rows(store) == rows([note(0), note(1)])


def test_a_log_with_a_gap_or_an_old_one_that_is_refused_is_never_appended_to(store):
    plant(store, "s", 4, rows([note(0)]) + rows([note(1)], 5))
    with pytest.raises(turnlog.CorruptLogError, match="seq 1 is damaged"):
        store.open_raw("s", strict=False)
    plant(store, "old", 0, [UNKNOWN])
    with pytest.raises(turnlog.UnsupportedFormatError):
        store.open_raw("old", strict=False)


def test_the_revision_changes_with_the_log_and_closing_the_store_closes_the_writer(store):
    plant_old(store)
    writer = store.open_raw("s")
    revision = store.stat("s").revision
    writer.append(rows([note(0)], writer.next_seq))
    assert revision != store.stat("s").revision == store.list()[0].revision
    store.close()
    with pytest.raises(turnlog.BackendError, match="closed"):
        writer.append(b"")


def test_attachments_are_fetched_as_far_as_they_can_be(store, tmp_path):
    sound, damaged, missing = png(1), png(2), png(3)
    batch = rows(turn_with(1, *map(image_block, (damaged, missing, sound))))
    with turnlog.open(tmp_path / "home/sessions") as home, store.create_raw(HEADER) as writer:
        put_unheld(home, sound)
        put_unheld(home, damaged, stored_as=b"other")
        faults = store.fetch_attachments("s", batch, source=home)
        writer.append(batch)
    assert ["is damaged" in faults[0], "is missing" in faults[1], len(faults)] == [True, True, 2]
    assert has(store, sound, damaged, missing) == [True, False, False]


def test_fetching_only_what_is_missing_writes_nothing_the_second_time(store, tmp_path):
    batch = rows(turn_with(1, *add_turn(store, "s", 1, png(1), b"a file")))
    with turnlog.open(tmp_path / "home/sessions") as home:
        assert home.fetch_attachments("s", batch, source=store, only_missing=True) == []
        before = files(tmp_path / "home")
        home.fetch_attachments("s", batch, source=store, only_missing=True)
        assert has(home, png(1)) == [True] and b"a file" in before.values()
    assert files(tmp_path / "home") == before


def test_an_attachment_outlives_the_session_that_first_had_it(store):
    blocks = add_turn(store, "first", 1, png(1))
    with store.create_raw(HEADER) as writer:
        writer.append(rows(turn_with(1, *blocks)))
    store.delete("first")
    assert has(store, png(1)) == [True]
