"""Labels, and the candidates for a page of `find`."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from turnlog.backends.contract import Backend
from turnlog.backends.records import ActivityQuery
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
from turnlog.format.errors import SessionNotFoundError, WriteConflictError

# Many of these come out alike if a label is used as a path or a pattern, or is trimmed, folded or normalised.
AWKWARD_TEXTS = ["a", "A", "a ", "a\n", "a=b", "%", "_", "../x", "'; --", '"\\', "1", "01", "\xe9", "e\u0301", "😀"]


class LabelConformance(Subject):
    """For a backend that has `labels`."""

    def test_labels_are_set_changed_and_removed(self, backend: Backend, other: Backend) -> None:
        create(backend, "neighbour")
        at = create(backend, "s", rows(0, 1))
        present(backend.labels).change("s", {"user": "7", "pinned": "1", "empty": ""})
        present(other.labels).change("s", {"user": "8", "pinned": None, "absent": None})
        present(backend.labels).change("s", {})
        expected = {"user": "8", "empty": ""}
        assert {entry.id: entry.labels for entry in other.list()} == {"neighbour": {}, "s": expected}
        assert (backend.stat("s").labels, backend.stat("s").live.revision) == (expected, at)
        present(backend.labels).change("s", dict.fromkeys(expected))
        assert (other.stat("s").labels, body(other, "s")) == ({}, rows(0, 1))

    def test_a_commit_changes_labels_with_the_log_or_not_at_all(self, backend: Backend, other: Backend) -> None:
        stale = create(backend, "s", rows(0, 1), labels={"user": "7", "pinned": "1", "absent": None})
        assert other.stat("s").labels == {"user": "7", "pinned": "1"}
        with claimed(backend, "s") as claim:
            staged = claim.stage(header_line("s", cwd="/moved"), [rows(0, 2)])
            present(other.labels).change("s", {"meanwhile": "1"})
            claim.commit(change(stale, live=staged, labels={"user": "8", "pinned": None}))
            with pytest.raises(WriteConflictError):
                claim.commit(change(stale, labels={"user": "9"}))
        assert (other.stat("s").labels, body(other, "s")) == ({"user": "8", "meanwhile": "1"}, rows(0, 2))
        commit(backend, "s", labels={"user": None, "meanwhile": None})
        assert other.stat("s").labels == {}

    def test_a_label_is_only_ever_text(self, backend: Backend, other: Backend) -> None:
        labels = {text: text for text in AWKWARD_TEXTS} | {"😀" * 128: "😀" * 1024}
        create(backend, "s")
        present(backend.labels).change("s", labels)
        assert other.stat("s").labels == labels
        present(backend.labels).change("s", {"%": None, "_": None, "a": None})
        assert other.stat("s").labels == {key: value for key, value in labels.items() if key not in ("%", "_", "a")}

    def test_only_a_session_that_exists_can_be_labelled(self, backend: Backend) -> None:
        create(backend, "neighbour")
        with pytest.raises(SessionNotFoundError):
            present(backend.labels).change("s", {"user": "7"})
        assert ids(backend) == ["neighbour"]
        create(backend, "s")
        assert backend.stat("s").labels == {}

    def test_labelling_neither_waits_for_a_writer_nor_disturbs_it(self, backend: Backend, other: Backend) -> None:
        at = create(backend, "s")
        with claimed(backend, "s") as claim:
            present(other.labels).change("s", {"a": "1"})
            at = claim.append(rows(0, 1), at)
            staged = claim.stage(header_line("s"), [rows(0, 2)])
            present(backend.labels).change("s", {"b": "2"})
            claim.commit(change(at, live=staged))
            assert (other.stat("s").labels, body(other, "s")) == ({"a": "1", "b": "2"}, rows(0, 2))
            present(other.labels).change("s", {"c": "3"})
            claim.delete()
        assert ids(other) == []

    def test_labels_outlast_every_commit_and_go_with_their_session(self, backend: Backend, other: Backend) -> None:
        create(backend, "s", rows(0, 1), header=header_line("s", 0, cwd="/a"))
        present(backend.labels).change("s", {"user": "7"})
        replace(backend, "s", rows(0, 2), header=header_line("s", cwd="/moved"))
        assert other.stat("s").labels == {"user": "7"}
        commit(backend, "s", live=backend.stat("s").backups[0])
        commit(backend, "s", drop=backend.stat("s").backups)
        replace(backend, "s", rows(0, 3), discard_displaced=True)
        assert other.stat("s").labels == {"user": "7"}
        delete(backend, "s")
        create(other, "s")
        assert backend.stat("s").labels == {}

    def test_concurrent_labellers_and_a_writer_lose_nothing(self, backend: Backend, other: Backend) -> None:
        def label(name: str) -> None:
            for number in range(4):
                present((backend if name < "c" else other).labels).change("s", {f"{name}{number}": name})

        at = create(backend, "s")
        with claimed(backend, "s") as claim, ThreadPoolExecutor(4) as pool:
            labellers = [pool.submit(label, name) for name in "abcd"]
            for seq in range(4):
                at = claim.append(rows(seq, seq + 1), at)
            for labeller in labellers:
                labeller.result()
        assert other.stat("s").labels == {f"{name}{number}": name for name in "abcd" for number in range(4)}
        assert body(other, "s") == rows(0, 4)


class ActivityIndexConformance(Subject):
    """For a backend with `labels`, `checkpoints` and an `index` that keeps `Entry.last_active`."""

    def test_last_active_is_known_until_the_live_log_changes(self, backend: Backend, other: Backend) -> None:
        def last_active() -> set[int | None]:
            return {other.stat("s").last_active, *(entry.last_active for entry in other.list())}

        stale = create(backend, "s", rows(0, 1))
        assert last_active() == {None}
        save_checkpoint(backend, "s", None, last_active=2**45)
        present(backend.labels).change("s", {"user": "7"})
        assert last_active() == {2**45}
        append(backend, "s", rows(1, 2))
        with claimed(backend, "s") as claim:
            present(backend.checkpoints).save(claim, stale, 1, None)
        assert last_active() == {None}
        with claimed(backend, "s") as claim:
            at = backend.stat("s").live.revision
            for seq in (2, 3):
                present(backend.checkpoints).save(claim, at, seq, b"checkpoint")
                assert last_active() == {seq}
                at = claim.append(rows(seq, seq + 1), at)
                assert last_active() == {None}
        save_checkpoint(backend, "s", None)
        replace(backend, "s", rows(0, 1))
        assert last_active() == {None}

    def test_candidates_hold_the_page_and_every_session_whose_activity_is_unknown(self, backend: Backend) -> None:
        choose = random.Random(1).choice
        projects: dict[str, str] = {}
        for session_id in [*"abcdefghijklmnABC", "a b", "\xe9", "\ufffd", "😀"]:
            projects[session_id] = choose(["/p", "/q"])
            create(backend, session_id, header=header_line(session_id, cwd=projects[session_id] + choose(["", "/"])))
            present(backend.labels).change(session_id, {"user": choose("78"), "pinned": choose(["1", "1", None])})
            if last_active := choose([None, 10, 20, 20, 20, 30]):
                save_checkpoint(backend, session_id, None, last_active=last_active)
        entries = {entry.id: entry for entry in backend.list()}
        assert {entry.last_active for entry in entries.values()} == {None, 10, 20, 30}

        for _ in range(200):
            query = ActivityQuery(
                labels=choose([{}, {"user": "7"}, {"user": "8", "pinned": "1"}, {"user": "%"}]),
                project=choose([None, None, "/p", "/q/"]),
                earliest=choose([None, None, 20]),
                latest=choose([None, None, 20]),
                after=choose([None, (choose([10, 20, 30]), choose([*entries]))]),
                limit=choose([None, 1, 3]),
            )
            labelled = [entry for entry in entries.values() if query.labels.items() <= entry.labels.items()]
            in_project = [entry for entry in labelled if (query.project or "").rstrip("/") in ("", projects[entry.id])]
            known = [(entry.last_active, entry.id) for entry in in_project if entry.last_active is not None]
            page = sorted((key for key in known if _is_in_range(key, query)), reverse=True)[: query.limit]
            needed = {name for _, name in page} | {entry.id for entry in in_project if entry.last_active is None}
            found = {entry.id: entry for entry in present(backend.index).candidates(query) or ()}
            assert needed <= found.keys(), query
            assert all(entry == entries[name] for name, entry in found.items())


def _is_in_range(key: tuple[int, str], query: ActivityQuery) -> bool:
    """Python orders text as its UTF-8 bytes are ordered."""
    return (
        (query.earliest is None or key[0] >= query.earliest)
        and (query.latest is None or key[0] <= query.latest)
        and (query.after is None or key < query.after)
    )
