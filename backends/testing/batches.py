"""Serving many sessions at once: batches for jobs, and a monitor for watchers."""

import time
from collections.abc import Collection
from contextlib import closing

import pytest

from turnlog.backends.contract import Backend, Monitor
from turnlog.backends.testing.logs import (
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
    rows,
)
from turnlog.backends.testing.subject import Subject
from turnlog.format.errors import TurnlogError

_ODD_IDS = ['"quoted', "nul\0", "é" * 400, "a,b}\\", "\ud800"]


class BatchConformance(Subject):
    """For a backend that has `batches`."""

    def test_looking_up_many_gives_what_stat_gives(self, backend: Backend) -> None:
        for session_id in ("other", *_ODD_IDS):
            create(backend, session_id, rows(0, 2))
        found = present(backend.batches).stat(["missing", *_ODD_IDS])
        assert sorted(found, key=lambda entry: entry.id) == list(map(backend.stat, sorted(_ODD_IDS)))
        assert not present(backend.batches).stat([])

    @pytest.mark.parametrize("parent", ["parent", *_ODD_IDS], ids=ascii)
    def test_offspring_are_the_sessions_whose_live_log_names_the_parent(self, backend: Backend, parent: str) -> None:
        create(backend, "fork", header=header_line("fork", parentSession=parent, isSeeded=True))
        create(backend, "child", header=header_line("child", parentSession=parent, origin="subagent"))
        create(backend, "grandchild", header=header_line("grandchild", parentSession="child", origin="subagent"))
        create(backend, "former", header=header_line("former", parentSession=parent))
        replace(backend, "former")
        assert sorted(entry.id for entry in present(backend.batches).offspring([parent])) == ["child", "fork"]

    def test_a_fetched_batch_reads_as_the_store_does(self, backend: Backend) -> None:
        contents = {"empty": [], "small": [rows(0, 3)], "large": bulky_blocks(3), "replaced": [rows(0, 1)]}
        for session_id, blocks in {**contents, "outside": [rows(0, 5)]}.items():
            create(backend, session_id, *blocks)
        append(backend, "small", rows(3, 4))
        replace(backend, "replaced", rows(0, 2))
        batch = present(backend.batches).fetch([*contents, "missing"])
        assert "small" in batch.ids and set(batch.ids) <= contents.keys()
        for session_id in [*batch.ids, "outside"] * 2:
            assert batch.backend.stat(session_id) == backend.stat(session_id)
            assert body(batch.backend, session_id) == body(backend, session_id)

    def test_new_sessions_appear_only_with_their_commit(self, backend: Backend, other: Backend) -> None:
        create(backend, "first")
        if (batch := present(backend.batches).creating(["abandoned", *_ODD_IDS])) is None:
            pytest.skip("it makes no sessions in batches")
        revisions = {each: create(batch.backend, each, rows(0, 2)) for each in batch.ids}
        assert ids(other) == ["first"] and batch.backend.stat("first") == other.stat("first")
        present(batch.commit)(_ODD_IDS)
        assert ids(other) == sorted(["first", *_ODD_IDS])
        for session_id in _ODD_IDS:
            with claimed(other, session_id) as claim:
                claim.append(rows(2, 3), revisions[session_id])
            assert body(backend, session_id) == rows(0, 3)

    def test_a_batch_with_a_taken_id_stores_nothing(self, backend: Backend, other: Backend) -> None:
        create(backend, "first")
        if (batch := present(backend.batches).creating(["a", "b", "c"])) is None:
            pytest.skip("it makes no sessions in batches")
        for session_id in batch.ids:
            create(batch.backend, session_id, rows(0, 2))
        create(other, "b", rows(0, 1))
        with pytest.raises(TurnlogError):
            present(batch.commit)(batch.ids)
        assert ids(other) == ["b", "first"] and body(other, "b") == rows(0, 1)

    def test_totals_agree_with_a_listing(self, backend: Backend) -> None:
        create(backend, "a", rows(0, 2))
        create(backend, "b", rows(0, 9))
        replace(backend, "b", rows(0, 4))
        size = sum(log.size for entry in backend.list() for log in (entry.live, *entry.backups))
        with claimed(backend, "a") as claim:
            claim.stage(header_line("a"), [rows(0, 1)])
            assert present(backend.index).totals() in (None, (2, size))


class MonitorConformance(Subject):
    """For a backend whose index has a `monitor`."""

    @pytest.mark.parametrize("change", ["append", "replace", "delete"])
    @pytest.mark.parametrize("is_own", [True, False])
    def test_a_monitor_reports_a_change(self, backend: Backend, other: Backend, change: str, is_own: bool) -> None:
        watched = frozenset(["s", "idle"])
        for session_id in watched:
            create(backend, session_id, rows(0, 2))
        with closing(present(present(backend.index).monitor())) as monitor:
            _wait_for(monitor, watched, watched)
            _wait_until_quiet(monitor, watched)
            writer = backend if is_own else other
            if change == "delete":
                delete(writer, "s")
            else:
                (append if change == "append" else replace)(writer, "s", rows(2, 3))
            _wait_for(monitor, watched, {"s"})

    def test_a_monitor_goes_on_with_the_log_that_has_replaced_an_old_one(self, backend: Backend) -> None:
        watched = frozenset(["s"])
        create(backend, "s", rows(0, 2), header=header_line("s", version=0))
        with closing(present(present(backend.index).monitor())) as monitor:
            _wait_until_quiet(monitor, watched)
            replace(backend, "s", rows(0, 2))
            _wait_for(monitor, watched, watched)
            _wait_until_quiet(monitor, watched)
            append(backend, "s", rows(2, 3))
            _wait_for(monitor, watched, watched)

    def test_a_monitor_reports_a_new_id_even_if_its_session_has_gone(self, backend: Backend) -> None:
        create(backend, "s")
        with closing(present(present(backend.index).monitor())) as monitor:
            _wait_for(monitor, frozenset(["s"]), {"s"})
            _wait_for(monitor, frozenset(["s", "gone"]), {"gone"})


def _wait_for(monitor: Monitor, watched: Collection[str], expected: Collection[str]) -> None:
    deadline, awaited = time.monotonic() + 30, set(expected)
    while awaited := awaited.difference(monitor.wait(watched)):
        assert time.monotonic() < deadline, f"it did not report {awaited}"


def _wait_until_quiet(monitor: Monitor, watched: Collection[str]) -> None:
    deadline = time.monotonic() + 30
    while any(monitor.wait(watched) for _ in range(3)):
        assert time.monotonic() < deadline, "it keeps reporting logs that do not change"
