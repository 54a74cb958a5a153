"""Appending without a lock, and making a session, in one step each."""

from collections.abc import Mapping

import pytest

from turnlog.backends.contract import Backend
from turnlog.backends.testing.logs import body, bulky_blocks, claimed, create, header_line, ids, present, revision, rows
from turnlog.backends.testing.subject import Subject
from turnlog.format.errors import SessionExistsError, WriteConflictError


def make(backend: Backend, session_id: str, labels: Mapping[str, str]) -> str:
    """Make an empty session that was last active at 4, and return its revision."""
    with claimed(backend, session_id, header_line(session_id)) as claim:
        return present(backend.access.direct).create(claim, header_line(session_id), labels, 4)


def append_unlocked(backend: Backend, batch: bytes, at: str, labels: Mapping[str, str] | None = None) -> str:
    """Append to the session "s", which is then last active at 5."""
    direct = present(backend.access.direct)
    with direct.unlocked("s", labels or {}) as claim:
        return direct.append(claim, batch, at, 5)


class DirectWriteConformance(Subject):
    """For a backend that has `labels` and `Access.direct`."""

    @pytest.fixture(params=["small", "large"])
    def batch(self, request: pytest.FixtureRequest) -> bytes:
        return b"".join(bulky_blocks(2)) if request.param == "large" else rows(0, 1)

    def test_a_session_is_made_in_one_step_with_its_labels(self, backend: Backend, other: Backend) -> None:
        made = make(backend, "s", {"user": "7"})
        with pytest.raises(SessionExistsError):
            make(other, "s", {"user": "8"})
        entry = other.stat("s")
        assert (entry.live.revision, entry.labels, body(other, "s")) == (made, {"user": "7"}, b"")

    def test_a_direct_append_serves_an_ordinary_claim(self, backend: Backend, batch: bytes) -> None:
        first = create(backend, "s")
        with backend.claim("s") as claim:
            latest = present(backend.access.direct).append(claim, batch, first, 5)
        assert (revision(backend, "s"), body(backend, "s")) == (latest, batch)

    def test_an_unlocked_append_needs_the_revision_and_the_labels(self, backend: Backend, batch: bytes) -> None:
        first = make(backend, "s", {"user": "7", "app": "é"})
        for labels in ({"user": "8"}, {"user": "7", "team": "7"}):
            with pytest.raises(WriteConflictError):
                append_unlocked(backend, batch, first, labels)
        assert append_unlocked(backend, batch, first, {"user": "7"}) == revision(backend, "s")
        with pytest.raises(WriteConflictError):
            append_unlocked(backend, batch, first)
        assert body(backend, "s") == batch
        if backend.index and backend.index.keeps_last_active:
            assert backend.stat("s").last_active == 5

    def test_an_unlocked_append_makes_no_session(self, backend: Backend, batch: bytes) -> None:
        at = make(backend, "other", {})
        with pytest.raises(WriteConflictError):
            append_unlocked(backend, batch, at)
        assert (ids(backend), body(backend, "other")) == (["other"], b"")

    def test_an_unlocked_append_gives_way_to_a_claim(self, backend: Backend, other: Backend, batch: bytes) -> None:
        if not self.locks:
            pytest.skip("this backend has no locks")
        at = create(backend, "s")
        with other.claim("s"), pytest.raises(WriteConflictError):
            append_unlocked(backend, batch, at)
        append_unlocked(backend, batch, at)
        assert body(backend, "s") == batch
