"""How `copy` carries attachments."""

import json
from unittest.mock import patch

import pytest

import turnlog
from tests.support.attachments import add_turn, has, image_block, png, put_unheld, turn_with
from tests.support.logs import plant, turn
from turnlog.backends import Change
from turnlog.backends.contract import create_store

RED, BLUE, GREY = png(255), png(0), png(128)


@pytest.fixture
def source(tmp_path):
    with turnlog.open(tmp_path / "source") as source:
        yield source


def statuses(source, target, **options):
    return {outcome.id: outcome.status for outcome in turnlog.copy(source, target, **options)}


def spying(owner, name):
    return patch.object(type(owner), name, autospec=True, side_effect=getattr(type(owner), name))


def test_each_content_is_sent_once_and_an_unchanged_session_is_not_read(source, any_store):
    add_turn(source, "a", 1, RED, b"a file")
    add_turn(source, "b", 1, RED)
    create_store(any_store._backend)
    with spying(any_store._backend.attachments, "put") as put:
        assert statuses(source, any_store) == {"a": "copied", "b": "copied"}
        assert put.call_count == 2
        add_turn(source, "a", 2, RED, BLUE)
        put.reset_mock()
        assert statuses(source, any_store) == {"a": "updated", "b": "unchanged"}
        assert put.call_count == 1
    with spying(source._backend, "read") as read_log, spying(source._backend.attachments, "read") as read_content:
        assert statuses(source, any_store) == {"a": "unchanged", "b": "unchanged"}
    assert read_log.call_count == read_content.call_count == 0
    assert turnlog.verify(any_store).totals == {"ok": 2}


@pytest.mark.parametrize("upgrade", [False, True])
@pytest.mark.parametrize("version", range(4))
def test_old_logs_have_theirs_carried_too(source, store, version, upgrade):
    put_unheld(source, RED)
    plant(source, "s", version, turn_with(1, image_block(RED), version=version))
    assert statuses(source, store, upgrade=upgrade) == {"s": "copied"}
    assert has(store, RED) == [True]


@pytest.mark.parametrize("backups", [False, True])
def test_what_only_a_backup_refers_to_goes_with_that_backup(source, store, backups):
    add_turn(source, "s", 1, RED)
    source.move("s", "/new")
    add_turn(source, "s", 2, BLUE)
    source.rollback("s", force=True)
    assert statuses(source, store, backups=backups) == {"s": "copied"}
    assert has(store, RED, BLUE) == [True, True]  # That backup has events of its own, so it is always copied.


def as_an_earlier_turnlog_left_it(store, session_id):
    """It carried no attachments, and its record of the copy had no word of them."""
    entry, attachments = store._backend.stat(session_id), store._backend.attachments
    attachments.release(attachments.holds(session_id))
    notes = json.loads(entry.notes)
    del notes["copy"]["attachments"]
    with store._backend.claim(session_id) as claim:
        claim.commit(Change(expected=entry.live.revision, fork=None, notes=json.dumps(notes).encode()))


@pytest.mark.slow
@pytest.mark.parametrize("is_ahead", [False, True])
def test_copying_again_completes_an_earlier_backup(source, any_store, is_ahead):
    add_turn(source, "s", 1, RED)
    turnlog.copy(source, any_store)
    as_an_earlier_turnlog_left_it(any_store, "s")
    if is_ahead:
        add_turn(any_store, "s", 2)
    assert turnlog.verify(any_store).totals == {"incomplete": 1}
    assert statuses(source, any_store, dry_run=True) == {"s": "updated"}
    assert has(any_store, RED) == [False]
    assert statuses(source, any_store) == {"s": "updated"}
    assert turnlog.verify(any_store).ok
    assert statuses(source, any_store) == {"s": "ahead" if is_ahead else "unchanged"}


def test_copying_again_brings_back_one_that_the_target_has_lost(source, store):
    add_turn(source, "s", 1, RED)
    turnlog.copy(source, store)
    store._backend.attachments.release(store._backend.attachments.holds("s"))
    assert statuses(source, store) == {"s": "updated"}
    assert has(store, RED) == [True]


def test_a_recheck_replaces_one_that_is_damaged_in_the_target(source, any_store):
    add_turn(source, "s", 1, RED)
    turnlog.copy(source, any_store)
    put_unheld(any_store, RED, stored_as=BLUE)
    assert statuses(source, any_store, recheck=True) == {"s": "updated"}
    assert has(any_store, RED) == [True]
    assert statuses(source, any_store, recheck=True) == {"s": "unchanged"}


def test_a_session_whose_image_is_missing_is_copied_and_fails_until_the_image_turns_up(source, store):
    put_unheld(source, BLUE)
    plant(source, "s", 4, turn_with(1, image_block(RED), image_block(BLUE)))
    planned, first = turnlog.copy(source, store, dry_run=True)["s"], turnlog.copy(source, store)["s"]
    assert (first.status, first.ok) == ("incomplete", False)
    assert f"{image_block(RED)['attachment']['attachmentId']} is missing from the source" in first.reason
    assert store.read("s").events == source.read("s").events
    with spying(source._backend, "read") as read_log:
        assert planned == first == turnlog.copy(source, store)["s"]
    assert read_log.call_count == 0
    put_unheld(source, RED)
    assert statuses(source, store) == {"s": "updated"}
    assert has(store, RED, BLUE) == [True, True]


def test_nothing_of_a_session_is_written_if_an_attachment_is_damaged_in_the_source(source, store):
    add_turn(source, "s", 1, RED, BLUE)
    put_unheld(source, BLUE, stored_as=GREY)
    outcome = turnlog.copy(source, store)["s"]
    assert outcome.status == "refused"
    assert f"{image_block(BLUE)['attachment']['attachmentId']} is damaged" in outcome.reason
    assert store.list() == []
    assert store._backend.attachments.is_empty()


def test_a_backend_without_attachments_takes_only_sessions_without(source, tmp_path):
    add_turn(source, "image", 1, RED)
    plant(source, "text", 4, turn(1))
    with (
        turnlog.open(tmp_path / "plain.db") as target,
        patch.object(target._backend, "attachments", None),
    ):
        report = turnlog.copy(source, target)
        assert (report["image"].status, report["text"].status) == ("failed", "copied")
        assert "cannot store attachments" in report["image"].reason
        assert turnlog.verify(target).totals == {"ok": 1}
        assert target.delete("text") == ["text"]


def test_a_store_without_attachments_gets_no_trace_of_them(source, tmp_path):
    plant(source, "s", 4, turn(1))
    with turnlog.open(tmp_path / "home" / "sessions") as target:
        turnlog.copy(source, target)
        target.fork("s")
        with spying(target._backend, "read") as read_log:
            assert turnlog.delete(target, ["s"]).ok
    assert read_log.call_count == 0
    assert [path.name for path in (tmp_path / "home").iterdir()] == ["sessions"]
