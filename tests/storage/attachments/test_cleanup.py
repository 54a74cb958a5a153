"""Deleting sessions and backups deletes the attachments that nothing else refers to, and no others."""

from itertools import count
from pathlib import Path

import pytest

import turnlog
from tests.support.attachments import add_turn, has, image_block, png, put_unheld, turn_with
from tests.support.logs import grow, plant, rows, turn
from tests.support.meanwhile import just_before
from tests.support.s3 import raw_s3
from turnlog.backends.folder.backend import FolderBackend
from turnlog.backends.testing.attachments import add, attachments_of
from turnlog.core.attachments import cleanup

RED, BLUE, GREY = png(255), png(0), png(128)


@pytest.fixture
def home(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/home/sessions") as store:
        yield store


def test_a_shared_image_goes_with_the_last_session(any_store):
    add_turn(any_store, "a", 1, RED, BLUE)
    add_turn(any_store, "b", 1, RED)
    any_store.delete("a")
    assert has(any_store, RED, BLUE) == [True, False]
    assert turnlog.delete(any_store, ["b"]).totals == {"deleted": 1}
    assert has(any_store, RED) == [False]


def test_a_subagents_attachments_go_with_its_parent(store):
    add_turn(store, "parent", 1)
    with store.create("child", parent_session="parent", origin="subagent", delegation_depth=1) as writer:
        writer.attach(RED)
    store.delete("parent")
    assert has(store, RED) == [False]


def test_a_fork_keeps_what_it_inherits(any_store):
    add_turn(any_store, "s", 1, RED)
    any_store.fork("s", child_id="fork")
    add_turn(any_store, "s", 2, BLUE)
    any_store.delete("s")
    assert has(any_store, RED, BLUE) == [True, False]
    any_store.delete("fork")
    assert has(any_store, RED) == [False]


def test_a_block_that_is_put_into_another_session_keeps_its_content(any_store):
    [block] = add_turn(any_store, "a", 1, RED)
    any_store.create("b").close()
    any_store.append("b", turn_with(1, block), at=0)
    any_store.delete("a")
    assert has(any_store, RED) == [True]


def test_a_salvaged_session_keeps_its_attachments(store):
    put_unheld(store, RED)
    plant(store, "s", 4, rows(turn_with(1, image_block(RED))) + b"garbage\n" + rows(turn(2), 11))
    assert store.repair("s", apply=True, salvage=True).status == "salvaged"
    store.delete("s")
    assert has(store, RED) == [True]


def test_a_backup_keeps_its_attachments_until_it_is_freed(any_store):
    add_turn(any_store, "s", 1, RED)
    any_store.move("s", "/new")
    add_turn(any_store, "s", 2, BLUE)
    any_store.rollback("s", force=True)
    add_turn(any_store, "other", 1, BLUE)
    any_store.delete("other")
    names = [backup.name for backup in any_store.backups("s")]
    turnlog.free_backups(any_store, ["s"], names=names, dry_run=True)
    assert has(any_store, RED, BLUE) == [True, True]
    assert turnlog.free_backups(any_store, ["s"], names=names).totals == {"freed": 1}
    assert has(any_store, RED, BLUE) == [True, False]


def test_freeing_a_backup_spares_what_has_been_attached_again(any_store):
    add_turn(any_store, "s", 1)
    any_store.move("s", "/new")
    add_turn(any_store, "s", 2, RED, BLUE)
    any_store.rollback("s", force=True)
    any_store.attach("s", RED)
    assert turnlog.free_backups(any_store, ["s"], names=[each.name for each in any_store.backups("s")]).ok
    assert has(any_store, RED, BLUE) == [True, False]
    any_store.delete("s")
    assert has(any_store, RED) == [False]


def test_what_is_attached_but_not_yet_sent_is_never_abandoned(any_store, monkeypatch):
    add_turn(any_store, "s", 1)
    any_store.attach("s", RED)
    monkeypatch.setattr(cleanup, "ABANDONED_AFTER_SECONDS", -60)
    turnlog.delete(any_store, [])
    assert has(any_store, RED) == [True]


def test_a_files_name_goes_with_the_last_session_that_uses_it(home, tmp_path):
    def names():
        return sorted(path.name for path in tmp_path.rglob("*.pdf"))

    blocks = {}
    for session_id, name in [("a", "a.pdf"), ("a2", "a.pdf"), ("unsent", "unsent.pdf"), ("c", "harness.pdf")]:
        with home.create(session_id) as writer:
            blocks[session_id] = writer.attach(b"the same form", name=name)
            writer.extend([] if session_id == "unsent" else turn_with(1, blocks[session_id]))
    plant(home, "harness", 4, turn_with(1, blocks["c"]))
    turnlog.delete(home, ["a", "c"])
    assert names() == ["a.pdf", "harness.pdf", "unsent.pdf"]
    for session_id, left in [("a2", ["harness.pdf", "unsent.pdf"]), ("harness", ["unsent.pdf"]), ("unsent", [])]:
        home.delete(session_id)
        assert names() == left
        assert turnlog.verify(home).ok


def test_a_delete_reads_only_the_logs_that_have_changed_since_the_last(home, whole_reads):
    for number in range(6):
        add_turn(home, f"s{number}", 1, GREY, png(number + 1))
    home.delete("s0")
    grow(home, "s5", rows(turn_with(2, image_block(png(2))), len(turn(1))))  # As the harness would, without a hold.
    read = whole_reads(home)
    home.delete("s1")
    assert set(read) == {"s1", "s5"}
    read.clear()
    home.delete("s2")
    assert read == ["s2"]
    assert has(home, GREY, png(2), png(3)) == [True, True, False]


@pytest.mark.parametrize("damage", [b"", b'{"a":', b"[1]", b"\xff"])
def test_a_damaged_record_of_the_search_costs_only_another_search(home, tmp_path, damage):
    add_turn(home, "a", 1, BLUE)
    add_turn(home, "b", 1, RED)
    plant(home, "harness", 4, turn_with(1, image_block(RED)))
    home.delete("a")
    (tmp_path / "home/attachments/turnlog/searched.json").write_bytes(damage)
    home.delete("b")
    assert has(home, RED) == [True]


def test_sessions_that_come_and_go_do_not_keep_a_deleted_ones_image(home, monkeypatch):
    add_turn(home, "a", 1, RED)
    listing, numbers = FolderBackend.list, count()

    def listing_amid_chats(backend):
        plant(home, chat := f"chat{next(numbers)}", 4, turn(1))
        plant(home, f"staying-{chat}", 4, turn(1))
        entries = listing(backend)
        home.delete(chat)
        return entries

    monkeypatch.setattr(FolderBackend, "list", listing_amid_chats)
    with turnlog.open(home.settings.url) as store:
        store.delete("a")
    assert has(home, RED) == [False]


def test_two_deletes_at_once_leave_no_image_that_both_sessions_had(any_store):
    add_turn(any_store, "a", 1, RED)
    add_turn(any_store, "b", 1, RED)
    with just_before(type(any_store._backend.attachments), "release", lambda: any_store.delete("b")):
        any_store.delete("a")
    assert has(any_store, RED) == [False]


def test_logs_that_the_harness_wrote_count_though_they_have_no_holds(home):
    for content in (RED, BLUE, GREY):
        put_unheld(home, content)
    plant(home, "a", 4, turn_with(1, image_block(RED), image_block(BLUE)))
    plant(home, "b", 0, turn_with(1, image_block(RED), version=0))
    home.delete("a")
    assert has(home, RED, BLUE, GREY) == [True, False, True]  # No log has ever named the last, so it is not ours.


def test_logs_that_an_earlier_turnlog_put_in_a_bucket_count_too(s3_url):
    raw_s3().pipe_file(marker := f"{s3_url}/turnlog-store.json", b'{"layout":1}')
    with turnlog.open(s3_url) as store:
        for content in (RED, BLUE):
            plant(store, f"earlier-{content == RED}", 4, turn_with(1, image_block(content)))
        for content in (RED, BLUE):
            add_turn(store, "new", 1, content)
            store.delete("new")
            assert raw_s3().cat_file(marker) == b'{"layout":3}\n'  # The logs are not searched again.
        assert has(store, RED, BLUE) == [True, True]
        store.delete("earlier-True")
        assert has(store, RED, BLUE) == [False, True]


def test_a_log_that_the_harness_writes_during_the_search_counts(home):
    add_turn(home, "a", 1, RED)
    plant(home, "b", 4, turn(1))
    harness_writes = lambda: plant(home, "c", 4, turn_with(1, image_block(RED)))  # noqa: E731
    with just_before(type(home._backend), "read", harness_writes, when=lambda _, session_id: session_id == "b"):
        home.delete("a")
    assert has(home, RED) == [True]


def test_an_unreadable_log_keeps_everything_until_a_later_delete(home, monkeypatch):
    add_turn(home, "a", 1, RED)
    plant(home, "newer", 4, turn(1))
    log = Path(home._backend.stat("newer").live.location)
    log.write_bytes(log.read_bytes().replace(b'"version": 4', b'"version": 9'))
    outcome = turnlog.delete(home, ["a"])["a"]
    assert (outcome.status, outcome.ok) == ("incomplete", False)
    assert "'newer' may need them" in outcome.reason
    assert has(home, RED) == [True]
    monkeypatch.setattr(cleanup, "ABANDONED_AFTER_SECONDS", -60)
    assert turnlog.delete(home, ["newer"]).ok
    assert has(home, RED) == [False]


def test_what_a_killed_copy_left_is_freed_a_day_later(any_store, monkeypatch):
    add(attachments_of(any_store._backend), "never-committed", RED)
    add_turn(any_store, "kept", 1, BLUE)
    turnlog.delete(any_store, [])
    assert has(any_store, RED, BLUE) == [True, True]
    monkeypatch.setattr(cleanup, "ABANDONED_AFTER_SECONDS", -60)
    turnlog.delete(any_store, [])
    assert has(any_store, RED, BLUE) == [False, True]


@pytest.mark.parametrize("step", ["holds", "unheld", "release"])
@pytest.mark.parametrize("copied", ["other", "old"])
def test_a_copy_at_any_step_of_a_delete_keeps_its_image(any_store, home, step, copied):
    add_turn(any_store, "old", 1, RED)
    add_turn(home, copied, 1, RED)
    with just_before(type(any_store._backend.attachments), step, lambda: turnlog.copy(home, any_store)):
        any_store.delete("old")
    # A copy of the same id that comes before the session is gone finds it diverged, and writes nothing.
    assert turnlog.verify(any_store).totals == ({} if (step, copied) == ("holds", "old") else {"ok": 1})


@pytest.mark.parametrize("step", ["stored", "hold", "commit"])
def test_a_delete_at_any_step_of_a_copy_leaves_the_copy_whole(any_store, home, step):
    add_turn(any_store, "old", 1, RED)
    add_turn(home, "new", 1, RED)
    with any_store._backend.claim("old") as claim:
        owner = type(claim if step == "commit" else any_store._backend.attachments)
    with just_before(owner, step, lambda: any_store.delete("old")):
        assert turnlog.copy(home, any_store).totals == {"copied": 1}
    assert turnlog.verify(any_store).totals == {"ok": 1}


def test_a_fork_is_refused_if_its_parents_image_is_deleted_meanwhile(store):
    add_turn(store, "s", 1, RED)
    with (
        just_before(type(store._backend.attachments), "hold", lambda: store.delete("s")),
        pytest.raises(turnlog.SessionNotFoundError),
    ):
        store.fork("s")
    assert store.list() == []


@pytest.mark.parametrize("any_location", ["jsonl", "sqlite", "postgres", "s3"], indirect=True)
@pytest.mark.parametrize("delete", [turnlog.Store.delete, turnlog.delete], ids=["call", "job"])
def test_deleting_a_family_lists_the_store_once_at_most(any_store, monkeypatch, delete):
    add_turn(any_store, "parent", 1, RED)
    for number in range(5):
        any_store.create(f"kid{number}", parent_session="parent", origin="subagent", delegation_depth=1).close()
    listings, backend_class = [], type(any_store._backend)
    real = backend_class.list
    monkeypatch.setattr(backend_class, "list", lambda backend: listings.append(backend) or real(backend))
    delete(any_store, "parent")
    # After the job's own listing, a folder is looked at again for what the harness has written meanwhile.
    assert len(listings) <= (2 if any_store.is_sessions_folder and delete is turnlog.delete else 1)
    assert (any_store.list(), has(any_store, RED)) == ([], [False])
