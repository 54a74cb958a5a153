"""Staging, committing and deleting: each happens whole or not at all."""

from collections.abc import Iterator

import pytest

from turnlog.backends.contract import Backend
from turnlog.backends.records import Change, ForkPoint, tail_name
from turnlog.backends.testing.logs import (
    append,
    backup_bodies,
    body,
    bulky_blocks,
    change,
    claimed,
    commit,
    create,
    delete,
    header_line,
    ids,
    replace,
    revision,
    rows,
)
from turnlog.backends.testing.subject import Subject
from turnlog.format.errors import SessionExistsError, SessionNotFoundError, WriteConflictError
from turnlog.format.header import CURRENT_VERSION

FIRST, SECOND, THIRD = (rows(0, 3, text) for text in ("1st", "2nd", "3rd"))


class CommitChecks(Subject):
    """Each kind of `Change`, and deleting."""

    def test_a_staged_session_is_invisible_until_it_is_committed(self, backend: Backend, other: Backend) -> None:
        create(backend, "neighbour")
        with claimed(backend, "s", header_line("s")) as claim:
            staged = claim.stage(header_line("s"), [FIRST, SECOND])
            with claim.read_staged(staged) as reader:
                assert (reader.header_line, b"".join(reader.blocks())) == (header_line("s"), FIRST + SECOND)
            assert ids(other) == ["neighbour"]
            with pytest.raises(SessionNotFoundError):
                other.stat("s")
            claim.commit(change(None, live=staged))
            assert (body(other, "s"), revision(other, "s")) == (FIRST + SECOND, staged.revision)

    def test_an_abandoned_creation_leaves_the_id_free(self, backend: Backend) -> None:
        with claimed(backend, "s", header_line("s", cwd="/a")) as claim:
            claim.stage(header_line("s", cwd="/a"), [FIRST])
        create(backend, "s", SECOND, header=header_line("s", cwd="/b"))
        assert (ids(backend), body(backend, "s"), backup_bodies(backend, "s")) == (["s"], SECOND, [])

    def test_a_staged_replacement_changes_nothing(self, backend: Backend, other: Backend) -> None:
        create(backend, "s", FIRST)
        before = other.stat("s")
        with claimed(backend, "s") as claim:
            claim.stage(header_line("s"), [SECOND])
            assert (other.stat("s"), body(other, "s")) == (before, FIRST)
        assert other.stat("s") == before

    @pytest.mark.parametrize("error", [OSError("from the source"), ValueError("from the source")], ids=repr)
    def test_an_error_from_the_blocks_passes_through_unchanged(self, backend: Backend, error: Exception) -> None:
        def failing() -> Iterator[bytes]:
            yield from bulky_blocks(2)
            raise error

        at = create(backend, "s", FIRST)
        with claimed(backend, "s") as claim:
            with pytest.raises(type(error)) as caught:
                claim.stage(header_line("s"), failing())
            assert caught.value is error
            claim.append(SECOND, at)
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (FIRST + SECOND, [])

    def test_a_log_can_be_staged_while_the_store_is_being_read(self, backend: Backend) -> None:
        at = create(backend, "s", FIRST, header=header_line("s", 3))
        with claimed(backend, "s") as claim, backend.read("s") as source:
            staged = claim.stage(header_line("s"), source.blocks())
            claim.commit(change(at, live=staged))
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (FIRST, [FIRST])

    def test_an_id_that_is_taken_cannot_be_created_in_any_project(self, backend: Backend) -> None:
        create(backend, "s", FIRST, header=header_line("s", 0, cwd="/a"))
        for cwd in ("/a", "/b"):
            with pytest.raises(SessionExistsError):
                create(backend, "s", SECOND, header=header_line("s", cwd=cwd))
        with claimed(backend, "s") as claim, pytest.raises(SessionExistsError):
            claim.commit(change(None, live=claim.stage(header_line("s", cwd="/a"), [SECOND])))
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (FIRST, [])

    def test_one_claim_can_create_append_replace_and_append(self, backend: Backend) -> None:
        with claimed(backend, "s", header_line("s")) as claim:
            staged = claim.stage(header_line("s"), [])
            claim.commit(change(None, live=staged))
            at = claim.append(FIRST, staged.revision)
            staged = claim.stage(header_line("s"), [SECOND])
            claim.commit(change(at, live=staged))
            with pytest.raises(WriteConflictError):
                claim.append(THIRD, at)
            claim.append(THIRD, staged.revision)
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (SECOND + THIRD, [FIRST])

    @pytest.mark.parametrize("version", [0, CURRENT_VERSION - 1, CURRENT_VERSION])
    def test_a_replace_keeps_the_original_as_a_backup(self, backend: Backend, version: int) -> None:
        create(backend, "s", FIRST, header=header_line("s", version))
        original = append(backend, "s", SECOND)
        staged = replace(backend, "s", THIRD)
        entry = backend.stat("s")
        assert (body(backend, "s"), entry.live.revision, entry.inspection.status) == (THIRD, staged, "current")
        assert [backup.revision for backup in entry.backups] == [original]
        with backend.read("s", backup=entry.backups[0].name) as reader:
            assert (reader.header_line, b"".join(reader.blocks())) == (header_line("s", version), FIRST + SECOND)

    def test_backups_are_listed_oldest_first_under_names_of_their_own(self, backend: Backend) -> None:
        create(backend, "s", FIRST, header=header_line("s", 0))
        for content in (SECOND, THIRD, FIRST + FIRST):
            replace(backend, "s", content)
        entry = backend.stat("s")
        assert backup_bodies(backend, "s") == [FIRST, SECOND, THIRD]
        assert len({log.name for log in (entry.live, *entry.backups)}) == 4

    def test_a_commit_at_a_stale_revision_changes_nothing(self, backend: Backend) -> None:
        create(backend, "s", FIRST)
        stale = replace(backend, "s", SECOND, notes=b"kept")
        append(backend, "s", THIRD)
        before = backend.stat("s")
        with claimed(backend, "s") as claim:
            staged = claim.stage(header_line("s"), [THIRD])
            for attempt in (change(stale, live=staged, drop=before.backups, tails=(b"torn",)), change(stale)):
                with pytest.raises(WriteConflictError):
                    claim.commit(attempt)
        assert backend.stat("s") == before
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (SECOND + THIRD, [FIRST])

    @pytest.mark.parametrize("cwd", ["/new", "/old"])
    @pytest.mark.parametrize("version", [0, CURRENT_VERSION])
    def test_a_rollback_swaps_a_backup_with_the_live_log(self, backend: Backend, version: int, cwd: str) -> None:
        old_header, new_header = header_line("s", version, cwd=cwd), header_line("s", cwd="/new")
        old = create(backend, "s", FIRST, header=old_header)
        new = replace(backend, "s", SECOND, header=new_header, tails=(b"torn",))
        for header, live, kept in (
            (old_header, (old, FIRST), (new, SECOND)),
            (new_header, (new, SECOND), (old, FIRST)),
        ):
            commit(backend, "s", live=backend.stat("s").backups[0])
            (entry,) = backend.list()
            assert (entry.obstacle, entry.tails) == (None, (tail_name(b"torn"),))
            with backend.read("s") as reader:
                assert (reader.header_line, entry.inspection.header) == (header, reader.header)
                assert (entry.live.revision, b"".join(reader.blocks())) == live
            assert [(log.revision, body(backend, "s", backup=log)) for log in entry.backups] == [kept]

    def test_a_log_that_was_rolled_back_to_can_grow(self, backend: Backend) -> None:
        create(backend, "s", FIRST)
        at = append(backend, "s", SECOND)
        replace(backend, "s", THIRD, header=header_line("s", cwd="/moved"))
        with claimed(backend, "s") as claim:
            claim.commit(change(revision(backend, "s"), live=backend.stat("s").backups[0]))
            claim.append(THIRD, at)
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (FIRST + SECOND + THIRD, [THIRD])

    def test_a_session_can_arrive_with_its_backups(self, backend: Backend) -> None:
        logs = [(0, FIRST), (3, SECOND), (CURRENT_VERSION, THIRD), (CURRENT_VERSION, FIRST + FIRST)]
        with claimed(backend, "s", header_line("s")) as claim:
            *added, live = (claim.stage(header_line("s", version), [content]) for version, content in logs)
            claim.commit(change(None, live=live, add=tuple(added)))
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (FIRST + FIRST, [FIRST, SECOND, THIRD])
        assert [log.revision for log in backend.stat("s").backups] == [log.revision for log in added]

    def test_an_added_backup_never_becomes_live_even_if_its_version_is_higher(self, backend: Backend) -> None:
        at = create(backend, "s", FIRST, header=header_line("s", 0))
        with claimed(backend, "s") as claim:
            claim.commit(change(at, add=(claim.stage(header_line("s"), [SECOND]),)))
        assert (revision(backend, "s"), body(backend, "s"), backup_bodies(backend, "s")) == (at, FIRST, [SECOND])

    @pytest.mark.parametrize("version", [0, CURRENT_VERSION])
    def test_a_displaced_log_can_be_discarded(self, backend: Backend, version: int) -> None:
        create(backend, "s", FIRST, header=header_line("s", version))
        replace(backend, "s", SECOND, discard_displaced=True)
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (SECOND, [])

    def test_dropping_a_backup_leaves_the_rest(self, backend: Backend) -> None:
        create(backend, "s", FIRST, header=header_line("s", 0))
        replace(backend, "s", SECOND)
        at = replace(backend, "s", THIRD)
        commit(backend, "s", drop=backend.stat("s").backups[:1])
        assert (revision(backend, "s"), body(backend, "s"), backup_bodies(backend, "s")) == (at, THIRD, [SECOND])

    def test_a_backup_that_has_changed_is_not_dropped(self, backend: Backend) -> None:
        create(backend, "s", FIRST, header=header_line("s", 0))
        replace(backend, "s", SECOND)
        as_it_was = backend.stat("s").backups
        commit(backend, "s", live=as_it_was[0])
        append(backend, "s", THIRD)
        commit(backend, "s", live=backend.stat("s").backups[0])
        with pytest.raises(WriteConflictError):
            commit(backend, "s", drop=as_it_was)
        assert backup_bodies(backend, "s") == [FIRST + THIRD]

    def test_metadata_lasts_until_the_next_commit_replaces_it(self, backend: Backend, other: Backend) -> None:
        fork, notes = ForkPoint("parent\0\ud83d", 2**40), bytes(range(256))
        create(backend, "s", FIRST, header=header_line("s", isSeeded=True), fork=fork, notes=notes)
        at = append(backend, "s", SECOND)
        assert [(entry.fork, entry.notes) for entry in other.list()] == [(fork, notes)]
        for new_fork, new_notes in ((ForkPoint(None, 0), b"{}"), (None, b"")):
            commit(backend, "s", fork=new_fork, notes=new_notes)
            entry = other.stat("s")
            assert (entry.fork, entry.notes, entry.live.revision, entry.backups) == (new_fork, new_notes, at, ())
        with claimed(backend, "s") as claim:
            claim.append(THIRD, at)
        assert body(other, "s") == FIRST + SECOND + THIRD

    def test_tails_are_saved_once_and_outlast_a_replace(self, backend: Backend) -> None:
        tails = (b'{"type":"tor', b"\x28\xb5\x2f\xfd\x00\xff")
        create(backend, "s", FIRST, tails=tails[:1])
        commit(backend, "s", tails=tails + tails)
        replace(backend, "s", SECOND)
        assert sorted(backend.stat("s").tails) == sorted(map(tail_name, tails))
        assert tuple(backend.read_tail("s", tail_name(tail)) for tail in tails) == tails
        assert backup_bodies(backend, "s") == [FIRST]

    def test_a_change_of_an_entry_keeps_what_it_does_not_name(self, backend: Backend) -> None:
        create(backend, "s", FIRST, fork=ForkPoint("p", 1), notes=b"old")
        with claimed(backend, "s") as claim:
            claim.commit(Change.of(backend.stat("s"), notes=b"new"))
            claim.commit(Change.of(backend.stat("s"), live=claim.stage(header_line("s"), [SECOND])))
        assert (backend.stat("s").fork, backend.stat("s").notes) == (ForkPoint("p", 1), b"new")

    def test_delete_takes_everything_of_one_session(self, backend: Backend, other: Backend) -> None:
        create(backend, "s2", THIRD)
        create(backend, "s", FIRST, header=header_line("s", 0))
        replace(backend, "s", SECOND, fork=ForkPoint("p", 1), notes=b"n", tails=(b"torn",))
        delete(backend, "s")
        assert (ids(other), body(other, "s2")) == (["s2"], THIRD)
        for look in (other.stat, other.read, other.claim):
            with pytest.raises(SessionNotFoundError):
                look("s")
        create(other, "s", THIRD)
        entry = backend.stat("s")
        assert (body(backend, "s"), entry.backups, entry.tails, entry.fork, entry.notes) == (THIRD, (), (), None, b"")

    def test_a_store_outlives_its_last_session(self, backend: Backend, other: Backend) -> None:
        create(backend, "s")
        delete(backend, "s")
        assert other.exists()
        assert ids(other) == []

    def test_a_revision_never_comes_back_for_other_bytes(self, backend: Backend) -> None:
        revisions = []
        for number in range(0, 8, 2):
            revisions.append(create(backend, "s", rows(0, 1, str(number))))
            revisions.append(append(backend, "s", rows(1, 2)))
            revisions.append(replace(backend, "s", rows(0, 1, str(number + 1)), discard_displaced=True))
            delete(backend, "s")
        assert len(set(revisions)) == len(revisions)


class ErasureConformance(Subject):
    """For a backend that applies `Change.drop_tails`."""

    def test_tails_are_dropped_by_name(self, backend: Backend, other: Backend) -> None:
        create(backend, "neighbour", tails=(b"one",))
        create(backend, "s", FIRST, tails=(b"one", b"two", b"three"))
        commit(backend, "s", drop_tails=tuple(map(tail_name, (b"one", b"three", b"absent"))), tails=(b"three", b"four"))
        assert sorted(other.read_tail("s", name) for name in other.stat("s").tails) == [b"four", b"three", b"two"]
        with pytest.raises(SessionNotFoundError):
            other.read_tail("s", tail_name(b"one"))
        replace(backend, "s", SECOND, drop_tails=other.stat("s").tails)
        assert (other.stat("s").tails, other.read_tail("neighbour", tail_name(b"one"))) == ((), b"one")
