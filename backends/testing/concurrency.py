"""Two writers, many threads, racing processes, and processes that are killed."""

import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.testing import processes
from turnlog.backends.testing.logs import (
    append,
    backup_bodies,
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
    revision,
    rows,
)
from turnlog.backends.testing.processes import WriterProcess, numbered_log, writer_process
from turnlog.backends.testing.subject import Subject
from turnlog.format.errors import SessionExistsError, SessionLockedError, WriteConflictError

KILLS = 3


def _delete_and_recreate(backend: Backend) -> None:
    delete(backend, "s")
    create(backend, "s", rows(0, 2))


RIVALS: dict[str, Callable[[Backend], object]] = {
    "appends": lambda backend: append(backend, "s", rows(2, 3)),
    "replaces": lambda backend: replace(backend, "s", rows(0, 2)),
    "deletes": lambda backend: delete(backend, "s"),
    "re-creates": _delete_and_recreate,
}


class ConcurrencyChecks(Subject):
    """Writers and readers that meet in one process."""

    @pytest.mark.parametrize("rival", RIVALS)
    def test_of_two_writers_only_one_gets_through(self, backend: Backend, other: Backend, rival: str) -> None:
        at = create(backend, "s", rows(0, 1))
        with claimed(backend, "s") as claim:
            at = claim.append(rows(1, 2), at)
            staged = claim.stage(header_line("s"), [rows(0, 9)])
            if self.locks:
                for second in (other, backend):
                    with pytest.raises(SessionLockedError):
                        RIVALS[rival](second)
                claim.append(rows(2, 3), at)
                assert body(other, "s") == rows(0, 3)
            else:
                RIVALS[rival](other)
                left_by_rival = list(other.list())
                with pytest.raises(WriteConflictError):
                    claim.append(rows(2, 3), at)
                with pytest.raises(WriteConflictError):
                    claim.commit(change(at, live=staged))
                assert list(other.list()) == left_by_rival

    def test_of_two_creators_only_one_gets_through(self, backend: Backend, other: Backend) -> None:
        with claimed(backend, "s", header_line("s")) as claim:
            creation = change(None, live=claim.stage(header_line("s"), [rows(0, 1, "first")]))
            if self.locks:
                with pytest.raises((SessionLockedError, SessionExistsError)):
                    create(other, "s", rows(0, 1, "second"))
                claim.commit(creation)
            else:
                create(other, "s", rows(0, 1, "second"))
                with pytest.raises(SessionExistsError):
                    claim.commit(creation)
        assert body(other, "s") == rows(0, 1, "first" if self.locks else "second")

    def test_a_claim_holds_up_no_reader_and_no_other_session(self, backend: Backend, other: Backend) -> None:
        create(backend, "s", rows(0, 1))
        with claimed(backend, "s") as claim:
            claim.stage(header_line("s"), [rows(0, 2)])
            create(other, "t", rows(0, 3))
            assert (ids(other), body(other, "s"), body(backend, "t")) == (["s", "t"], rows(0, 1), rows(0, 3))
        append(other, "s", rows(1, 2))

    def test_threads_share_a_backend(self, backend: Backend) -> None:
        def write_and_read(session_id: str) -> bytes:
            create(backend, session_id)
            for seq in range(4):
                append(backend, session_id, rows(seq, seq + 1, session_id))
            return body(backend, session_id)

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(write_and_read, "abcd")) == [rows(0, 4, session_id) for session_id in "abcd"]


class ProcessChecks(Subject):
    """Writers in processes of their own, which race, fork and are killed."""

    def test_processes_racing_to_create_a_store_and_its_sessions_have_one_winner_each(
        self, backend: Backend, location: str, options: Mapping[str, Any]
    ) -> None:
        names = ["a", "b", "c", "d"]
        with _ready_writers(len(names), location, options) as writers:
            for name, writer in zip(names, writers, strict=True):
                writer.tell((processes.race_to_create, name))
            wins = [(won, name) for name, writer in zip(names, writers, strict=True) for won in writer.hear().split()]
        assert sorted(won for won, _ in wins) == processes.CONTESTED_IDS
        assert ids(backend) == sorted(names + processes.CONTESTED_IDS)
        for won, name in wins:
            assert (body(backend, won), backend.stat(won).obstacle) == (rows(0, 1, name), None)

    def test_a_writer_killed_while_appending_loses_and_doubles_nothing(
        self, backend: Backend, location: str, options: Mapping[str, Any]
    ) -> None:
        create(backend, "s")
        stored = 0
        with _ready_writers(KILLS, location, options) as writers:
            for writer in writers:
                writer.tell((processes.keep_appending, stored))
                acknowledged = _kill_at_work(writer, seed=stored)
                _take_over(backend, self._cut_any_tail)
                content = body(backend, "s")
                stored = content.count(b"\n")
                assert content == rows(0, stored)
                assert acknowledged <= stored <= acknowledged + processes.BATCH_ROWS
                assert self.tears or stored % processes.BATCH_ROWS == 0
        append(backend, "s", rows(stored, stored + 1))
        assert body(backend, "s") == rows(0, stored + 1)

    def test_a_writer_killed_while_committing_leaves_the_old_state_or_the_new(
        self, backend: Backend, location: str, options: Mapping[str, Any]
    ) -> None:
        create(backend, "s", numbered_log(0), notes=b"0")
        live = 0
        with _ready_writers(KILLS, location, options) as writers:
            for writer in writers:
                writer.tell((processes.keep_replacing, live + 1))
                acknowledged = _kill_at_work(writer, seed=live)
                _take_over(backend, lambda backend, claim: None)
                live = int(backend.stat("s").notes)
                assert live in (acknowledged, acknowledged + 1)
                assert (ids(backend), body(backend, "s")) == (["s"], numbered_log(live))
                assert numbered_log(live - 1) in backup_bodies(backend, "s")
        commit(backend, "s", drop=backend.stat("s").backups)
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (numbered_log(live), [])

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    def test_a_forked_child_that_releases_its_parents_claim_does_not_spoil_it(self, backend: Backend) -> None:
        at = create(backend, "s", rows(0, 1))
        with claimed(backend, "s") as claim:
            replacement = change(at, live=claim.stage(header_line("s"), [rows(0, 2)]))
            child = multiprocessing.get_context("fork").Process(target=claim.release)
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0
            claim.commit(replacement)
        assert (body(backend, "s"), backup_bodies(backend, "s")) == (rows(0, 2), [rows(0, 1)])

    def _cut_any_tail(self, backend: Backend, claim: Claim) -> None:
        with backend.read("s") as reader:
            list(reader.blocks())
        if reader.torn_tail:
            assert self.tears
            present(backend.folder).cut_tail(claim, revision(backend, "s"))


@contextmanager
def _ready_writers(number: int, location: str, options: Mapping[str, Any]) -> Iterator[list[WriterProcess]]:
    with ExitStack() as stack:
        writers = [stack.enter_context(writer_process(location, options)) for _ in range(number)]
        assert [writer.hear() for writer in writers] == ["ready"] * number
        yield writers


def _kill_at_work(writer: WriterProcess, seed: int) -> int:
    """Let it finish a few writes, kill it at some point of a later one, and return the last that it acknowledged."""
    writer.hear()
    started = time.monotonic()
    heard = [writer.hear(), writer.hear()]
    time.sleep(random.Random(seed).random() * (time.monotonic() - started))
    return int([*heard, *writer.kill()][-1])


def _take_over(backend: Backend, tidy_up: Callable[[Backend, Claim], None]) -> None:
    """Claim a dead writer's session. A server may take a moment to finish its last request and to notice its death."""
    deadline = time.monotonic() + 10
    while True:
        time.sleep(0.2)
        try:
            with claimed(backend, "s") as claim:
                return tidy_up(backend, claim)
        except SessionLockedError:
            if time.monotonic() > deadline:
                raise
