"""Checkpoints: bytes that a backend keeps beside the live log, for as long as that log only grows."""

import random

from turnlog.backends.contract import Backend
from turnlog.backends.testing.logs import (
    append,
    body,
    change,
    claimed,
    commit,
    create,
    delete,
    header_line,
    ids,
    present,
    replace,
    rows,
    save_checkpoint,
)
from turnlog.backends.testing.subject import Subject


class CheckpointConformance(Subject):
    """For a backend that has `checkpoints`."""

    def test_the_latest_checkpoint_comes_back_and_changes_nothing_else(self, backend: Backend, other: Backend) -> None:
        create(backend, "neighbour")
        create(backend, "s", rows(0, 2))
        before = backend.stat("s")
        assert present(other.checkpoints).load("s") is None
        for checkpoint in (bytes(range(256)), random.Random(1).randbytes(200_000), b"short"):
            save_checkpoint(backend, "s", checkpoint)
            assert present(other.checkpoints).load("s") == checkpoint
        after = other.stat("s")
        assert (after.live, after.backups, after.tails, after.notes) == (before.live, (), (), b"")
        assert (ids(other), body(other, "s")) == (["neighbour", "s"], rows(0, 2))
        assert present(other.checkpoints).load("neighbour") is None

    def test_a_checkpoint_outlasts_appends_and_saves_without_one(self, backend: Backend, other: Backend) -> None:
        at = create(backend, "s", rows(0, 1))
        with claimed(backend, "s") as claim:
            present(backend.checkpoints).save(claim, at, 1, b"kept")
            at = claim.append(rows(1, 2), at)
            present(backend.checkpoints).save(claim, at, 2, None)
            claim.append(rows(2, 3), at)
        assert present(other.checkpoints).load("s") == b"kept"
        append(other, "s", rows(3, 4))
        save_checkpoint(other, "s", None)
        assert (present(backend.checkpoints).load("s"), body(backend, "s")) == (b"kept", rows(0, 4))

    def test_a_checkpoint_for_an_earlier_revision_is_not_saved(self, backend: Backend) -> None:
        stale = create(backend, "s", rows(0, 1))
        with claimed(backend, "s") as claim:
            at = claim.append(rows(1, 2), stale)
            present(backend.checkpoints).save(claim, at, 2, b"kept")
            present(backend.checkpoints).save(claim, stale, 1, b"stale")
            claim.append(rows(2, 3), at)
        assert present(backend.checkpoints).load("s") == b"kept"

    def test_only_a_commit_that_changes_the_live_log_drops_the_checkpoint(self, backend: Backend) -> None:
        create(backend, "s", rows(0, 1))
        save_checkpoint(backend, "s", b"first")
        commit(backend, "s", notes=b"notes", tails=(b"torn",))
        assert present(backend.checkpoints).load("s") == b"first"
        replace(backend, "s", rows(0, 2))
        assert present(backend.checkpoints).load("s") is None
        save_checkpoint(backend, "s", b"second")
        commit(backend, "s", live=backend.stat("s").backups[0])
        assert present(backend.checkpoints).load("s") is None

    def test_a_checkpoint_can_be_saved_right_after_a_commit(self, backend: Backend, other: Backend) -> None:
        at = None
        with claimed(backend, "s", header_line("s", cwd="/a")) as claim:
            for cwd in ("/a", "/moved"):
                staged = claim.stage(header_line("s", cwd=cwd), [rows(0, 2)])
                claim.commit(change(at, live=staged))
                at = staged.revision
                present(backend.checkpoints).save(claim, at, 1, cwd.encode())
                assert present(other.checkpoints).load("s") == cwd.encode()
        assert present(other.checkpoints).load("s") == b"/moved"

    def test_a_checkpoint_goes_with_its_session(self, backend: Backend, other: Backend) -> None:
        create(backend, "s", rows(0, 1))
        save_checkpoint(backend, "s", b"old")
        delete(backend, "s")
        assert ids(other) == []
        create(other, "s", rows(0, 1))
        assert (present(backend.checkpoints).load("s"), present(other.checkpoints).load("s")) == (None, None)
