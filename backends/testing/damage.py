"""Logs that the backend did not write itself: foreign, damaged and torn ones."""

import pytest

from turnlog.backends.contract import Backend, children_of
from turnlog.backends.records import tail_name
from turnlog.backends.testing.logs import (
    FUTURE_VERSION,
    append,
    body,
    bulky_blocks,
    claimed,
    create,
    delete,
    header_line,
    ids,
    present,
    replace,
    revision,
    rows,
)
from turnlog.backends.testing.subject import Subject
from turnlog.format.errors import CorruptLogError, UnsupportedFormatError
from turnlog.format.header import CURRENT_VERSION

GARBAGE = b"\x00\xff neither rows nor any compression of them \xfe" * 20


class RefusalChecks(Subject):
    """Logs that cannot be read are refused, and spoil no others."""

    def plant(self, location: str, session_id: str, version: int, header_line: bytes, body: bytes) -> None:
        """Put a session without a `cwd` into the store, which exists, without going through the backend's checks.

        Store `header_line` properly, as that of a log of this `version`, and `body` raw, so that it does not decode.
        """
        raise NotImplementedError

    def test_a_newer_version_is_refused_before_its_body_is_decoded(self, backend: Backend, location: str) -> None:
        create(backend, "sound")
        self.plant(location, "future", FUTURE_VERSION, header_line("future", FUTURE_VERSION, addedLater=True), GARBAGE)
        with pytest.raises(UnsupportedFormatError, match=f"v{FUTURE_VERSION}.*v{CURRENT_VERSION}.*newer") as caught:
            backend.read("future")
        assert caught.value.session_id == "future"
        assert caught.value.location
        inspection = backend.stat("future").inspection
        assert (inspection.status, inspection.version, inspection.header) == ("unsupported", FUTURE_VERSION, None)

    def test_a_malformed_header_is_corrupt(self, backend: Backend, location: str) -> None:
        create(backend, "sound")
        self.plant(location, "bad", CURRENT_VERSION, b"not a header\n", GARBAGE)
        with pytest.raises(CorruptLogError, match="header"):
            backend.read("bad")

    def test_unreadable_sessions_are_listed_spoil_no_other_and_can_be_deleted(
        self, backend: Backend, location: str
    ) -> None:
        create(backend, "sound", rows(0, 1))
        self.plant(location, "future", FUTURE_VERSION, header_line("future", FUTURE_VERSION), GARBAGE)
        self.plant(location, "bad", CURRENT_VERSION, b"not a header\n", GARBAGE)
        self.plant(location, "garbled", CURRENT_VERSION, header_line("garbled"), GARBAGE)
        statuses = {entry.id: entry.inspection.status for entry in backend.list()}
        assert statuses == {"sound": "current", "future": "unsupported", "bad": "malformed", "garbled": "current"}
        assert (body(backend, "sound"), list(children_of(backend, "sound"))) == (rows(0, 1), [])
        for session_id in ("future", "bad", "garbled"):
            delete(backend, session_id)
        assert ids(backend) == ["sound"]


class ChecksumConformance(Subject):
    """For a backend that can tell damaged bytes from sound ones."""

    def damage(self, location: str, session_id: str) -> None:
        """Change a byte in the middle of the live log's stored rows, without going through the backend."""
        raise NotImplementedError

    def test_damage_is_corrupt_and_never_a_shorter_or_different_log(self, backend: Backend, location: str) -> None:
        blocks = [*bulky_blocks(3), rows(0, 1)]
        create(backend, "s", *blocks[:-1])
        append(backend, "s", blocks[-1])
        self.damage(location, "s")
        with pytest.raises(CorruptLogError):
            body(backend, "s")

    def test_a_damaged_log_can_be_listed_replaced_and_deleted(self, backend: Backend, location: str) -> None:
        create(backend, "s", *bulky_blocks(1))
        self.damage(location, "s")
        assert ids(backend) == ["s"]
        replace(backend, "s", rows(0, 1))
        assert body(backend, "s") == rows(0, 1)
        with pytest.raises(CorruptLogError):
            body(backend, "s", backup=backend.stat("s").backups[0])
        delete(backend, "s")
        assert ids(backend) == []


class TornTailConformance(Subject):
    """For a sessions folder, in which a crash can leave part of a batch behind."""

    tears = True

    def tear(self, location: str, session_id: str) -> bytes:
        """End the live log with the start of a batch, short of its first whole row. Return the bytes added."""
        raise NotImplementedError

    def test_a_torn_tail_is_reported_and_left_alone_by_readers(self, backend: Backend, location: str) -> None:
        whole = create(backend, "s", rows(0, 3))
        tail = self.tear(location, "s")
        torn = revision(backend, "s")
        with backend.read("s") as reader:
            assert (b"".join(reader.blocks()), reader.torn_tail) == (rows(0, 3), tail)
        assert revision(backend, "s") == torn != whole

    def test_a_reader_can_tell_whether_a_writer_may_yet_finish_the_tail(self, backend: Backend) -> None:
        create(backend, "s", rows(0, 3))
        with claimed(backend, "s"):
            assert present(backend.folder).is_claimed("s") == self.locks
        assert not present(backend.folder).is_claimed("s")

    def test_a_torn_tail_is_saved_before_it_is_cut(self, backend: Backend, location: str) -> None:
        create(backend, "s", rows(0, 3))
        tail = self.tear(location, "s")
        with claimed(backend, "s") as claim:
            claim.append(rows(3, 4), present(backend.folder).cut_tail(claim, revision(backend, "s")))
        with backend.read("s") as reader:
            assert (b"".join(reader.blocks()), reader.torn_tail) == (rows(0, 4), b"")
        assert backend.stat("s").tails == (tail_name(tail),)
        assert backend.read_tail("s", tail_name(tail)) == tail

    def test_a_backup_keeps_its_torn_tail(self, backend: Backend, location: str) -> None:
        create(backend, "s", rows(0, 3), header=header_line("s", 0))
        tail = self.tear(location, "s")
        replace(backend, "s", rows(0, 4))
        with backend.read("s", backup=backend.stat("s").backups[0].name) as reader:
            assert (b"".join(reader.blocks()), reader.torn_tail) == (rows(0, 3), tail)
