"""Copies between a store that has had an erasure and one that has not."""

import shutil
from itertools import product
from pathlib import Path

import pytest

import turnlog
from tests.storage.erase.test_redact import chat, everywhere, save_tail, words
from tests.storage.erase.test_rewrite import add_notes, emptied
from tests.support.killing import is_killed_at
from tests.support.logs import grow, grow_old, ids, plant, rows, snapshot, statuses, turn, turns
from tests.support.secrets import MARKER, SECRET, holders, is_gone


@pytest.fixture
def mirror(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/mirror/sessions") as store:
        yield store


def redacted(store, text=SECRET):
    report = turnlog.redact(store, text)
    assert report.ok, report.failures


def outline(store):
    return {(info.id, e.seq, e.type, e.time) for info in store.list() for e in store.events(info.id)}


def test_a_copy_erases_every_place_in_the_mirror(folder, any_store):
    block = everywhere(folder)
    turnlog.copy(folder, any_store)
    redacted(folder)
    expected, before = {"fork": "updated", "s": "updated"}, snapshot(any_store)
    assert statuses(turnlog.copy(folder, any_store, dry_run=True)) == expected and snapshot(any_store) == before
    assert statuses(turnlog.copy(any_store, folder)) == {"fork": "ahead", "s": "ahead"} and is_gone(folder)
    assert statuses(turnlog.copy(folder, any_store)) == expected
    assert is_gone(any_store) and snapshot(any_store) == snapshot(folder)
    with pytest.raises(turnlog.AttachmentNotFoundError):
        any_store.read_attachment(block)
    assert turnlog.copy(folder, any_store).totals == turnlog.copy(any_store, folder).totals == {"unchanged": 2}


@pytest.mark.parametrize("directions", ["".join(each) for each in product("<>", repeat=3)])
@pytest.mark.parametrize("state", ["up to date", "behind", "before the text", "ahead", "diverged"])
@pytest.mark.parametrize("options", [{}, {"keep_both": True, "upgrade": True, "backups": False}], ids=["", "options"])
def test_no_order_of_copies_brings_the_text_back_or_loses_an_event(folder, mirror, state, directions, options):
    plant(folder, "s", 0, turns(1, version=0, says="hi" if state == "before the text" else SECRET))
    if state in ("up to date", "ahead"):
        chat(folder)
    turnlog.copy(folder, mirror, **options)
    if state not in ("up to date", "ahead"):
        chat(folder)
    if state in ("ahead", "diverged"):
        chat(mirror, says=f"the mirror's own {SECRET}")
    events = outline(folder), outline(mirror)
    redacted(folder)
    for direction in directions:
        report = turnlog.copy(*((folder, mirror) if direction == ">" else (mirror, folder)), **options)
        assert is_gone(folder) and outline(folder) >= events[0] and outline(mirror) >= events[1]
        assert report.ok == (state not in ("ahead", "diverged"))
        assert is_gone(mirror) or not report.ok or direction == "<"
    redacted(mirror)  # As a failed copy advises.
    for pair in ((mirror, folder), (folder, mirror)):
        assert turnlog.copy(*pair, **options | {"keep_both": True}).ok
    assert is_gone(folder) and is_gone(mirror)
    assert state == "diverged" or outline(folder) == outline(mirror) == events[0] | events[1]


@pytest.mark.parametrize("backups", [True, False])
def test_an_upgraded_mirror_of_an_old_log_stays_upgraded(folder, mirror, backups):
    plant(folder, "s", 0, turns(1, version=0, says=SECRET))
    turnlog.copy(folder, mirror, upgrade=True, backups=backups)
    grow_old(folder, "s", 2)
    redacted(folder)
    assert statuses(turnlog.copy(folder, mirror)) == {"s": "updated"}
    assert is_gone(mirror) and mirror.stat("s").stored_version == 4 and words(mirror) == words(folder)


def test_a_mirror_follows_a_source_that_has_freed_the_log_which_it_has(folder, mirror):
    plant(folder, "s", 0, turns(1, version=0, says=SECRET))
    turnlog.copy(folder, mirror)
    chat(folder)
    turnlog.free_backups(folder)
    redacted(folder)
    assert turnlog.copy(folder, mirror).ok and is_gone(mirror) and snapshot(mirror) == snapshot(folder)


def test_events_at_the_same_seqs_and_times_are_not_taken_for_redacted_ones(folder, mirror):
    plant(folder, "s", 4, turn(1, says=SECRET))
    turnlog.copy(folder, mirror)
    grow(folder, "s", rows(turn(2, says=f"one {SECRET}"), 10))
    grow(mirror, "s", rows(turn(2, says="another"), 10))
    redacted(folder)
    assert statuses(turnlog.copy(folder, mirror)) == {"s": "diverged"} and "another 2" in words(mirror)


def in_label(store):
    store.label("s", {"title": f"about {SECRET}", SECRET: "1"})


def in_renamed_label(store):
    store.label("s", {"title": f"about {SECRET}"})
    return lambda: store.label("s", {"title": "renamed"})


def in_tail(store):
    save_tail(store, SECRET.encode())


def in_project(store):
    store.move("s", f"/home/{SECRET}")


def in_file(store):
    chat(store, says=[store.attach("s", SECRET.encode(), name="key")])


def in_base64(store):
    add_notes(store, "c2stbGl2ZS00ZjlYcVQ3Yloy")


def in_freed_backup(store):
    store.move("s", "/new")
    chat(store)
    store.rollback("s", force=True)
    return lambda: turnlog.free_backups(store, ["s"], names=[store.backups("s")[0].name])


@pytest.mark.parametrize("put", [in_label, in_renamed_label, in_tail, in_project, in_file, in_base64, in_freed_backup])
def test_a_text_that_is_in_one_place_only(folder, mirror, put):
    chat(folder, says="hi")
    afterwards = put(folder)
    turnlog.copy(folder, mirror)
    redacted(folder)
    if afterwards:
        afterwards()
    assert holders(mirror) == ["s"]
    turnlog.copy(mirror, folder)
    assert is_gone(folder)
    if put is in_freed_backup:  # The mirror's backup now has events of its own.
        assert not turnlog.copy(folder, mirror).ok
        redacted(mirror)
    assert turnlog.copy(folder, mirror).ok and is_gone(mirror) and is_gone(folder)


def test_a_source_goes_on_being_copied_after_both_sides_were_redacted(folder, mirror):
    everywhere(folder)
    turnlog.copy(folder, mirror)
    redacted(mirror)
    chat(folder, says="more")
    assert statuses(turnlog.copy(folder, mirror)) == {"fork": "ahead", "s": "diverged"} and is_gone(mirror)
    redacted(folder)
    for says in ("and more", "still more"):
        chat(folder, says=says)
        assert turnlog.copy(folder, mirror).ok and snapshot(mirror) == snapshot(folder)


@pytest.mark.parametrize("together", [True, False])
def test_each_side_may_lose_another_text(folder, mirror, together):
    for says in [f"{SECRET} and hunter2"] if together else [SECRET, "hunter2"]:
        chat(folder, says=says)
    turnlog.copy(folder, mirror)
    redacted(folder)
    redacted(mirror, "hunter2")
    assert not turnlog.copy(folder, mirror, keep_both=True).ok and not turnlog.copy(mirror, folder, keep_both=True).ok
    assert is_gone(folder) and is_gone(mirror, "hunter2")
    redacted(folder, "hunter2")
    assert turnlog.copy(folder, mirror).ok and is_gone(mirror)


def test_a_mirror_of_the_mirror_follows(folder, mirror, store):
    chat(folder)
    for _ in range(2):
        turnlog.copy(folder, mirror)
        turnlog.copy(mirror, store)
        redacted(folder)
    assert is_gone(store)


def test_a_fork_that_only_the_mirror_has_is_named_and_never_copied_back(folder, mirror):
    chat(folder)
    turnlog.copy(folder, mirror)
    mirror.fork("s", child_id="own")
    redacted(folder)
    for _ in range(2):
        [outcome] = turnlog.copy(folder, mirror)
        assert outcome.status == "incomplete" and "'own'" in outcome.reason and holders(mirror) == ["own"]
    assert statuses(turnlog.copy(mirror, folder)) == {"own": "diverged", "s": "unchanged"} and is_gone(folder)
    redacted(mirror)
    assert turnlog.copy(mirror, folder).ok and turnlog.copy(folder, mirror).ok and ids(folder) == ["own", "s"]


def test_keeping_both_does_not_bring_back_the_side_that_it_kept_before(folder, mirror):
    chat(folder, says="hi")
    turnlog.copy(folder, mirror)
    chat(folder)
    chat(mirror, says="own")
    turnlog.copy(folder, mirror, keep_both=True)
    redacted(mirror)
    assert not turnlog.copy(folder, mirror, keep_both=True).ok and is_gone(mirror)
    redacted(folder)
    assert turnlog.copy(folder, mirror, keep_both=True).ok and is_gone(mirror)


def test_an_earlier_export_brings_nothing_back_and_is_not_called_up_to_date(folder, tmp_path):
    chat(folder)
    with turnlog.open(tmp_path / "old.zip") as export:
        turnlog.copy(folder, export, ["s"])
        redacted(folder)
        assert statuses(turnlog.copy(export, folder, keep_both=True)) == {"s": "ahead"} and is_gone(folder)
        assert not turnlog.copy(folder, export, ["s"]).ok
    with turnlog.open(tmp_path / "new.zip") as export:
        turnlog.copy(folder, export, ["s"])
        assert not holders(export) and turnlog.copy(export, folder).totals == {"unchanged": 1}


def test_a_rewrite_reaches_the_mirror_and_is_never_undone(folder, mirror):
    for count in (1, 20):
        add_notes(folder, SECRET)
        turnlog.copy(folder, mirror)
        for _ in range(count):
            add_notes(folder, "later")
            turnlog.rewrite_events(folder, "s", emptied)
        assert statuses(turnlog.copy(mirror, folder)) == {"s": "ahead"} and is_gone(folder)
        assert turnlog.copy(folder, mirror).ok and is_gone(mirror) and snapshot(mirror) == snapshot(folder)
    add_notes(folder, SECRET)
    turnlog.copy(folder, mirror)
    add_notes(mirror, "kept")
    turnlog.rewrite_events(folder, "s", emptied)
    assert not turnlog.copy(folder, mirror).ok and not turnlog.copy(mirror, folder, keep_both=True).ok
    assert is_gone(folder) and mirror.read("s").events[-1].data == {"value": "kept"}


def test_a_rewritten_source_does_not_bring_back_what_was_redacted_in_the_mirror(folder, mirror):
    add_notes(folder, "pruned")
    add_notes(folder, SECRET)
    turnlog.copy(folder, mirror)
    redacted(mirror)
    turnlog.rewrite_events(folder, "s", lambda event: {} if event.data == {"value": "pruned"} else None)
    assert statuses(turnlog.copy(folder, mirror)) == {"s": "diverged"} and is_gone(mirror)
    redacted(folder)
    assert turnlog.copy(folder, mirror).ok and snapshot(mirror) == snapshot(folder)


def test_a_label_that_is_removed_from_a_mirror_leaves_no_copy(folder, mirror):
    chat(folder, says="hi", labels={"email": SECRET, SECRET: MARKER})
    turnlog.copy(folder, mirror)
    mirror.label("s", {"email": None, SECRET: None})
    assert is_gone(mirror)


def test_a_copy_back_from_an_outdated_mirror_does_not_restore_a_removed_label(folder, mirror, tmp_path):
    chat(folder, says="hi")
    with turnlog.open(tmp_path / "second.db") as second:
        for key in ("email", "phone"):
            folder.label("s", {key: SECRET})
            assert turnlog.copy(folder, mirror).ok and turnlog.copy(mirror, second).ok
            assert second.summary("s").labels == {key: SECRET}
            folder.label("s", {key: None})
            for _ in range(2):
                assert turnlog.copy(mirror, folder).ok and folder.summary("s").labels == {}
    mirror.label("s", {"topic": "food"})
    assert turnlog.copy(mirror, folder).ok and folder.summary("s").labels == {"topic": "food"}
    assert turnlog.copy(folder, mirror).ok and mirror.summary("s").labels == {"topic": "food"}


def test_a_stored_mirror_knows_its_source(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/mirror-with-source", tmp_path / "mirror")
    with turnlog.open(tmp_path / "mirror") as mirror, turnlog.open("memory://original") as original:
        assert turnlog.copy(mirror, original).ok and original.summary("s").labels == {"topic": "food"}
        original.label("s", {"topic": None})
        assert turnlog.copy(mirror, original).ok and original.summary("s").labels == {}


@pytest.mark.slow
def test_a_copy_that_is_killed_while_it_erases_is_finished_by_the_next(folder, tmp_path):
    everywhere(folder)
    with turnlog.open(tmp_path / "before.db") as before:
        turnlog.copy(folder, before)
        redacted(folder)
        for number in range(0, 1000, 3):
            with turnlog.open(f"zstd://{tmp_path}/{number}/sessions") as mirror:
                turnlog.copy(before, mirror)
                was_killed = is_killed_at(number, turnlog.copy, folder, mirror)
                assert turnlog.copy(folder, mirror).ok and is_gone(mirror) and snapshot(mirror) == snapshot(folder)
            if not was_killed:
                break
    assert number > 10
