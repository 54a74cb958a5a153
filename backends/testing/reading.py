"""What goes in comes out: stores, bytes, ids, listings, appends and snapshots."""

import time
from contextlib import nullcontext, suppress

import pytest

from turnlog.backends.contract import Backend, children_of
from turnlog.backends.reader import BLOCK_BYTES
from turnlog.backends.testing.logs import (
    append,
    body,
    bulky_blocks,
    claimed,
    create,
    delete,
    header_line,
    ids,
    replace,
    revision,
    rows,
)
from turnlog.backends.testing.subject import Subject
from turnlog.format.errors import ConfigError, InvalidEventError, SessionNotFoundError, TurnlogError, WriteConflictError
from turnlog.format.header import BYTE_ORDER_MARK, CURRENT_VERSION, inspect_header

ODD_LOGS = {
    "no rows": (header_line("s"), b""),
    "CRLF": (header_line("s").replace(b"\n", b"\r\n"), rows(0, 3).replace(b"\n", b"\r\n")),
    "byte-order mark": (BYTE_ORDER_MARK + header_line("s"), rows(0, 3)),
    "blank lines": (b"\n \n" + header_line("s"), b"\n" + rows(0, 1) + b"\n \n" + rows(1, 2)),
    "spaced header": (header_line("s").replace(b",", b" , "), rows(0, 1)),
    "invalid UTF-8 and NUL": (header_line("s"), b'{"a":"\xff\xc3\x00"}\nnot JSON\n' + rows(0, 1)),
    "surrogates and separators": (header_line("s", cwd="/\ud83d\0", agentPreset="\0"), rows(0, 2, "\\ud83d\u2028")),
    **{
        f"v{version}": (header_line("s", version, cwd="/project"), rows(0, 3)) for version in range(CURRENT_VERSION + 1)
    },
}

# Many of these come out alike if an id is used as a path or a pattern, or is unescaped, folded or normalised.
AWKWARD_IDS = [
    *(".", "..", "../out", "/abs", "a", "A", "a/b", "a\\b", "a%2Fb", "a~002Fb", "a b", "a\n", "a\0", "a\0b"),
    *("g1", "g[1]", "g*", "g?", "g%", "g_", "'; --", "\ud83d", "\ud83e", "\ufffd", "😀", "\xe9", "e\u0301"),
]


class ReadingChecks(Subject):
    """What was written can be listed and read, exactly."""

    def test_reading_a_missing_store_is_a_config_error_and_makes_nothing(self, backend: Backend) -> None:
        with pytest.raises(ConfigError):
            backend.list()
        for look in (backend.stat, backend.read, lambda parent: children_of(backend, parent)):
            with pytest.raises(ConfigError):
                look("s")
        with pytest.raises((ConfigError, SessionNotFoundError)):
            backend.claim("s")
        assert not backend.exists()

    def test_a_store_comes_into_being_at_its_first_write(self, backend: Backend, other: Backend) -> None:
        assert not other.exists()
        create(backend, "s")
        assert other.exists()
        assert ids(other) == ["s"]

    def test_what_is_not_in_the_store_is_not_found(self, backend: Backend) -> None:
        create(backend, "s")
        for look in (backend.stat, backend.read, backend.claim):
            with pytest.raises(SessionNotFoundError):
                look("absent")
        for name in ("absent", "../s", "*", "\0"):
            with pytest.raises(SessionNotFoundError):
                backend.read("s", backup=name)
            with pytest.raises(SessionNotFoundError):
                backend.read_tail("s", name)
        assert ids(backend) == ["s"]

    def test_closing_and_releasing_twice_is_harmless(self, backend: Backend, other: Backend) -> None:
        create(backend, "s", rows(0, 1))
        with claimed(backend, "s") as claim:
            claim.release()
        backend.close()
        backend.close()
        assert body(other, "s") == rows(0, 1)

    @pytest.mark.parametrize("kind", ODD_LOGS)
    def test_bytes_come_back_as_they_went_in(self, backend: Backend, kind: str) -> None:
        header, content = ODD_LOGS[kind]
        create(backend, "s", *filter(None, [content]), header=header)
        with backend.read("s") as reader:
            assert reader.header_line == header
            assert reader.header == inspect_header(header).header
            assert b"".join(reader.blocks()) == content
            assert reader.torn_tail == b""
        assert [entry.inspection for entry in backend.list()] == [inspect_header(header)]

    def test_a_large_log_comes_back_in_blocks_of_whole_rows(self, backend: Backend) -> None:
        blocks = bulky_blocks(12)
        create(backend, "s", *blocks[:6])
        append(backend, "s", b"".join(blocks[6:]))
        with backend.read("s") as reader:
            found = list(reader.blocks())
        assert all(block.endswith(b"\n") and len(block) <= 3 * BLOCK_BYTES for block in found)
        assert b"".join(found).splitlines() == b"".join(blocks).splitlines()

    def test_a_row_longer_than_a_block_stays_whole(self, backend: Backend) -> None:
        blocks = [rows(0, 1), rows(1, 2, "x" * 3 * BLOCK_BYTES), rows(2, 3)]
        create(backend, "s", *blocks)
        with backend.read("s") as reader:
            assert [row for block in reader.blocks() for row in block.splitlines(keepends=True)] == blocks

    def test_an_id_is_only_ever_text(self, backend: Backend) -> None:
        refused = {"A"} if self.ignores_case else set()
        for number, session_id in enumerate(AWKWARD_IDS):
            with pytest.raises(InvalidEventError, match="case") if session_id in refused else nullcontext():
                create(backend, session_id, rows(number, number + 1))
        assert ids(backend) == sorted({*AWKWARD_IDS} - refused)
        patterns = {"..", "g[1]", "g*", "g%", "A"}
        for session_id in patterns - refused:
            delete(backend, session_id)
        assert ids(backend) == sorted({*AWKWARD_IDS} - patterns)
        for number, session_id in enumerate(AWKWARD_IDS):
            if session_id not in patterns:
                assert body(backend, session_id) == rows(number, number + 1)

    def test_a_very_long_id_is_kept_or_clearly_refused(self, backend: Backend) -> None:
        create(backend, "s")
        kept = {}
        for number in range(2):
            session_id = bulky_blocks(1)[0][100:5000].decode() + str(number)
            with suppress(TurnlogError):
                create(backend, session_id, rows(0, number + 1))
                kept[session_id] = rows(0, number + 1)
        assert ids(backend) == sorted(["s", *kept])
        assert {session_id: body(backend, session_id) for session_id in kept} == kept

    def test_list_stat_and_read_agree(self, backend: Backend) -> None:
        create(backend, "s", rows(0, 2), header=header_line("s", 3))
        replace(backend, "s", rows(0, 3), notes=b"n", tails=(b"torn",))
        appended = append(backend, "s", rows(3, 4))
        entry = backend.stat("s")
        assert list(backend.list()) == [entry]
        assert (entry.id, entry.inspection.status, entry.obstacle) == ("s", "current", None)
        assert (entry.live.version, entry.live.revision) == (CURRENT_VERSION, appended)
        assert entry.live.size > 0
        assert abs(entry.live.modified - time.time()) < 600
        assert [backup.version for backup in entry.backups] == [3]
        with backend.read("s") as reader:
            assert (reader.log.name, reader.log.revision) == (entry.live.name, appended)

    def test_children_are_subagents_and_never_forks(self, backend: Backend) -> None:
        create(backend, "p%")
        create(backend, "new", header=header_line("new", parentSession="p%", origin="subagent"))
        create(backend, "old", header=header_line("old", 0, parentSession="p%", origin="subagent", cwd="/elsewhere"))
        create(backend, "fork", header=header_line("fork", parentSession="p%", isSeeded=True))
        create(backend, "cousin", header=header_line("cousin", parentSession="p%2", origin="subagent"))
        assert sorted(entry.id for entry in children_of(backend, "p%")) == ["new", "old"]
        assert list(children_of(backend, "new")) == []
        replace(backend, "new")
        assert list(children_of(backend, "p%")) == [backend.stat("old")]

    @pytest.mark.parametrize("version", [0, CURRENT_VERSION])
    def test_each_append_is_seen_at_once_under_a_new_revision(
        self, backend: Backend, other: Backend, version: int
    ) -> None:
        revisions = [create(backend, "s", header=header_line("s", version))]
        with claimed(backend, "s") as claim:
            for seq in range(4):
                revisions.append(claim.append(rows(seq, seq + 1), revisions[-1]))
                assert revision(other, "s") == revisions[-1]
                assert body(other, "s") == rows(0, seq + 1)
        assert len(set(revisions)) == 5

    def test_an_append_at_another_revision_is_a_conflict(self, backend: Backend) -> None:
        first = create(backend, "s", rows(0, 1))
        foreign = create(backend, "t", rows(0, 1))
        with claimed(backend, "s") as claim:
            second = claim.append(rows(1, 2), first)
            for stale in (first, foreign, "nonsense"):
                with pytest.raises(WriteConflictError):
                    claim.append(rows(1, 2), stale)
        assert (body(backend, "s"), revision(backend, "s")) == (rows(0, 2), second)

    def test_after_gives_only_the_rows_added_since(self, backend: Backend) -> None:
        revisions = [create(backend, "s", rows(0, 1))]
        with claimed(backend, "s") as claim:
            for seq in range(1, 30):
                revisions.append(claim.append(rows(seq, seq + 1), revisions[-1]))
        for held in (0, 1, 15, 28, 29):
            assert body(backend, "s", after=revisions[held]) == rows(held + 1, 30)
        with backend.read("s", after=revisions[1]) as reader:
            assert (reader.header_line, reader.log.revision) == (header_line("s"), revisions[-1])

    def test_after_is_a_conflict_if_the_log_does_not_continue_that_revision(self, backend: Backend) -> None:
        replaced = create(backend, "s", rows(0, 2, "a"))
        deleted = replace(backend, "s", rows(0, 4, "b"))
        with pytest.raises(WriteConflictError):
            body(backend, "s", after=replaced)
        delete(backend, "s")
        create(backend, "s", rows(0, 6, "c"))
        for stale in (replaced, deleted, "nonsense"):
            with pytest.raises(WriteConflictError):
                body(backend, "s", after=stale)

    def test_an_open_reader_keeps_its_snapshot_through_appends_and_a_replace(
        self, backend: Backend, other: Backend
    ) -> None:
        create(backend, "s", rows(0, 1))
        at = append(backend, "s", rows(1, 2))
        with other.read("s") as reader:
            with claimed(backend, "s") as claim:
                for seq in range(2, 30):
                    at = claim.append(rows(seq, seq + 1), at)
            replace(backend, "s", rows(0, 5, "new"))
            assert b"".join(reader.blocks()) == rows(0, 2)

    def test_a_reader_whose_log_is_destroyed_gets_all_of_it_or_an_error(self, backend: Backend, other: Backend) -> None:
        blocks = bulky_blocks(3)
        create(backend, "s", *blocks)
        append(backend, "s", rows(0, 1))
        with other.read("s") as reader:
            delete(backend, "s")
            create(backend, "s", rows(0, 5, "new"))
            with suppress(TurnlogError):
                assert b"".join(reader.blocks()).splitlines() == b"".join([*blocks, rows(0, 1)]).splitlines()
