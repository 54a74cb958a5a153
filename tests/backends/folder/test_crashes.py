"""A failure, and a kill, at every call that changes the disk, for every kind of commit."""

import errno
import json
import os
import re
from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from tests.support import harness
from turnlog.backends.contract import create_store
from turnlog.backends.records import ForkPoint
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import (
    append,
    body,
    change,
    claimed,
    commit,
    create,
    delete,
    header_line,
    replace,
    revision,
    rows,
)
from turnlog.backends.zstd import frames
from turnlog.format.errors import BackendError, SessionNotFoundError

CHANGING_CALLS = ("write", "fsync", "fdatasync", "link", "replace", "unlink", "ftruncate", "mkdir", "rmdir")
METADATA = {"fork": ForkPoint("parent", 3), "notes": b"new", "tails": (b"torn",), "labels": {"user": "7"}}


def log(mark):
    """Rows that the harness takes in any version, told apart by their time."""
    return b'{"type":"turn/start","seq":0,"time":%d,"data":{"turn":1}}\n' % mark


def header(session_id, version=4, cwd="/old"):
    return header_line(session_id, version, cwd=cwd)


def with_versions(*versions, then_cwd=None):
    def prepare(backend, session_id):
        create(backend, session_id, log(0), header=header(session_id, versions[0]), notes=b"old")
        for mark, version in enumerate(versions[1:], 1):
            replace(backend, session_id, log(mark), header=header(session_id, version), notes=b"old")
        if then_cwd:
            replace(backend, session_id, log(7), header=header(session_id, cwd=then_cwd), notes=b"old")

    return prepare


def with_side_files(backend, session_id):
    with_versions(0, 4)(backend, session_id)
    backend.labels.change(session_id, {"a": "1"})
    with claimed(backend, session_id) as claim:
        claim.save_checkpoint(revision(backend, session_id), 1, b"old")


def misplaced(backend, session_id):
    with_versions(0, 3)(backend, session_id)
    folder = Path(backend.stat(session_id).live.location).parent
    Path(backend.location, "--elsewhere--").mkdir(exist_ok=True)
    folder.rename(Path(backend.location, "--elsewhere--", session_id))


def misnamed(backend, session_id):
    with_versions(0)(backend, session_id)
    path = Path(backend.stat(session_id).live.location)
    path.rename(path.with_name(path.name.replace("session", "session.v4")))


def replacing(version=4, cwd="/old", **members):
    return lambda backend, id: replace(backend, id, log(9), header=header(id, version, cwd), **METADATA, **members)


def rolling_back(backend, session_id):
    commit(backend, session_id, live=backend.stat(session_id).backups[0], **METADATA)


def arriving_with_backups(backend, session_id):
    with claimed(backend, session_id, header(session_id)) as claim:
        *added, live = (claim.stage(header(session_id, v), [log(mark)]) for mark, v in enumerate((0, 4, 4)))
        claim.commit(change(None, live=live, add=tuple(added), **METADATA))


def renewing_backup(backend, session_id):
    entry = backend.stat(session_id)
    with claimed(backend, session_id) as claim:
        added, live = (claim.stage(header(session_id, version), [log(8 + version)]) for version in (0, 4))
        claim.commit(change(entry.live.revision, live=live, add=(added,), drop=entry.backups, discard_displaced=True))


def nothing(backend, session_id):
    pass


COMMITS = {
    "create": (nothing, lambda backend, id: create(backend, id, log(9), header=header(id))),
    "create-with-backups": (nothing, arriving_with_backups),
    "create-with-labels": (nothing, lambda backend, id: create(backend, id, log(9), header=header(id), **METADATA)),
    "append": (with_versions(4), lambda backend, id: append(backend, id, log(9).replace(b"turn/start", b"x"))),
    "upgrade": (with_versions(0), replacing()),
    "upgrade-discarding": (with_versions(0), replacing(discard_displaced=True)),
    "replace": (with_versions(0, 4), replacing()),
    "replace-without-links": (with_versions(0, 4), replacing()),
    "replace-by-older": (with_versions(0, 4), replacing(0)),
    "renew-backup": (with_versions(0, 4), renewing_backup),
    "roll-back-to-v0": (with_versions(0, 3, 4), rolling_back),
    "roll-back-to-v4": (with_versions(4, 4), rolling_back),
    "drop": (with_versions(0, 4, 4), lambda backend, id: commit(backend, id, drop=backend.stat(id).backups)),
    "metadata": (with_versions(4), lambda backend, id: commit(backend, id, **METADATA)),
    "move": (with_versions(0, 4), replacing(cwd="/new")),
    "move-back": (with_versions(0, then_cwd="/new"), rolling_back),
    "fix-place": (misplaced, replacing()),
    "fix-name": (misnamed, replacing()),
    "delete": (with_versions(0, 4, 4), delete),
    "replace-with-side-files": (with_side_files, replacing()),
    "delete-with-side-files": (with_side_files, delete),
}
# In the middle of these, the harness finds no log rather than a wrong one.
BY_WAY_OF_NOTHING = {"move", "move-back", "replace-without-links"}


def no_links(*arguments, **options):
    raise OSError(errno.EPERM, "Operation not permitted")


@contextmanager
def interrupted(number, interruption, *, links=True):
    """Put `interruption` in place of the call of that number. Yields a list that has its name once it is reached."""
    calls, reached = count(), []

    def counted(name, real):
        def call(*arguments, **options):
            if next(calls) == number:
                reached.append(name)
                interruption()
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        if not links:
            patch.setattr(os, "link", no_links)
        for name in CHANGING_CALLS:
            patch.setattr(os, name, counted(name, getattr(os, name)))
        yield reached


def failed_at(number, action, links=True, code=errno.EIO):
    def fail():
        raise OSError(code, os.strerror(code))

    with interrupted(number, fail, links=links) as reached:
        try:
            action()
        except BackendError as error:
            assert reached
            assert os.strerror(code) in str(error)
        else:
            assert code == errno.ENOSPC or reached in ([], ["unlink"], ["rmdir"]), "only tidying up may fail in silence"
    return bool(reached)


def full_at(number, action, links=True):
    """A commit that frees space works around this failure."""
    return failed_at(number, action, links, errno.ENOSPC)


def killed_at(number, action, links=True):
    if not (child := os.fork()):
        try:
            with interrupted(number, lambda: os._exit(9), links=links):
                action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def state(backend, session_id):
    """All there is to know of a session, but for what differs from one run to the next."""
    try:
        entry = backend.stat(session_id)
    except SessionNotFoundError:
        return None
    logs = [
        (log.name, log.version, body(backend, session_id, backup=None if log is entry.live else log))
        for log in (entry.live, *entry.backups)
    ]
    tails = [backend.read_tail(session_id, name) for name in entry.tails]
    return logs, entry.inspection.header.cwd, tails, entry.fork, entry.notes, bool(entry.obstacle), entry.labels


def files(backend, session_id):
    found = (path for path in Path(backend.location).glob(f"*/{session_id}/*") if path.name != "session.lock")
    return sorted((path.parent.parent.name, path.name, path.stat().st_nlink) for path in found)


def outcomes(backend, kind):
    prepare, act = COMMITS[kind]
    prepare(backend, session_id := f"{kind}-whole")
    old = state(backend, session_id), files(backend, session_id)
    with interrupted(None, None, links="without-links" not in kind):
        act(backend, session_id)
    return old, (state(backend, session_id), files(backend, session_id))


def interruptions(backend, kind, interrupt):
    """The ids of sessions, each left by an interruption one call later than the last."""
    prepare, act = COMMITS[kind]
    for number in count():
        prepare(backend, session_id := f"{kind}-{number}")
        if not interrupt(number, lambda id=session_id: act(backend, id), links="without-links" not in kind):
            return
        yield session_id


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["drop", "delete"])
def test_freeing_space_gets_past_a_full_disk_at_any_call(tmp_path, kind):
    backend = open_backend(f"jsonl://{tmp_path}")
    _, new = outcomes(backend, kind)
    states = [state(backend, session_id) for session_id in interruptions(backend, kind, full_at)]
    assert len(states) > 8
    assert all(found == new[0] for found in states)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["move", "move-back", "replace-without-links", "roll-back-to-v0"])
def test_a_commit_that_a_kill_left_half_done_is_unfinished_until_the_next_claim(tmp_path, kind):
    backend = open_backend(f"jsonl://{tmp_path}")
    old, new = outcomes(backend, kind)
    unfinished = 0
    for session_id in interruptions(backend, kind, killed_at):
        has_taken_effect = state(backend, session_id) != old[0]
        named = [file[:2] for file in files(backend, session_id) if not re.search(r"\.(tmp|commit|lock)$", file[1])]
        has_temporaries = any(name.endswith(".tmp") for _, name, _ in files(backend, session_id))
        if backend.stat(session_id).unfinished:
            unfinished += 1
            assert has_taken_effect and (has_temporaries or named != [file[:2] for file in new[1]])
        elif has_taken_effect:
            assert [file for file in named if ".jsonl" in file[1]] == [f[:2] for f in new[1] if ".jsonl" in f[1]]
        backend.claim(session_id).release()
        assert backend.stat(session_id).unfinished is None
    assert unfinished


@pytest.mark.slow
def test_a_commit_that_is_still_running_is_not_unfinished(tmp_path):
    backend = open_backend(f"jsonl://{tmp_path}")
    seen = []

    def looked_at(number, action, links):
        with interrupted(number, lambda: seen.extend(entry.unfinished for entry in backend.list())) as reached:
            action()
        return bool(reached)

    assert len([*interruptions(backend, "move", looked_at)]) > 8
    assert set(seen) == {None}


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [failed_at, killed_at])
@pytest.mark.parametrize("kind", COMMITS)
def test_an_interrupted_commit_leaves_the_old_state_or_the_new(tmp_path, kind, interrupt):
    backend = open_backend(f"{'zstd' if interrupt is killed_at else 'jsonl'}://{tmp_path}")
    old, new = outcomes(backend, kind)
    seen = []
    for session_id in interruptions(backend, kind, interrupt):
        found = state(backend, session_id)
        assert found in (old[0], new[0])
        seen.append(found == new[0])
        with suppress(SessionNotFoundError), claimed(backend, session_id):
            pass
        assert (state(backend, session_id), files(backend, session_id)) == (new if seen[-1] else old)
    assert seen == sorted(seen)
    assert set(seen) == ({False} if (kind, interrupt) == ("append", failed_at) else {False, True})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["roll-back-to-v0", "move"])
def test_a_kill_while_finishing_or_taking_back_a_commit_changes_nothing(tmp_path, kind):
    backend = open_backend(str(tmp_path))
    old, new = outcomes(backend, kind)
    for session_id in interruptions(backend, kind, killed_at):
        found = state(backend, session_id)
        for number in count():
            if not killed_at(number, lambda id=session_id: backend.claim(id).release()):
                break
            assert state(backend, session_id) == found
        assert (found, files(backend, session_id)) in (old, new)


@pytest.mark.parametrize("interrupt", [failed_at, killed_at])
def test_an_interrupted_labelling_leaves_the_old_labels_or_the_new(tmp_path, interrupt):
    backend = open_backend(str(tmp_path))
    seen = []
    for number in count():
        with_side_files(backend, session_id := str(number))
        if not interrupt(number, lambda id=session_id: backend.labels.change(id, {"a": None, "b": "2"})):
            break
        seen.append(backend.stat(session_id).labels)
        backend.labels.change(session_id, {"c": "3"})
        assert backend.stat(session_id).labels == {**seen[-1], "c": "3"}
    assert {tuple(labels.items()) for labels in seen} == {(("a", "1"),), (("b", "2"),)}


def test_labelling_after_an_interrupted_commit_of_labels_outlasts_the_recovery(tmp_path):
    backend = open_backend(str(tmp_path))
    seen = set()
    for session_id in interruptions(backend, "replace-with-side-files", killed_at):
        expected = {**backend.stat(session_id).labels, "later": "1"}
        backend.labels.change(session_id, {"later": "1"})
        assert backend.stat(session_id).labels == expected
        backend.claim(session_id).release()
        assert backend.stat(session_id).labels == expected
        seen.add("user" in expected)
    assert seen == {False, True}


@pytest.mark.parametrize("interrupt", [failed_at, killed_at])
def test_an_interrupted_checkpoint_leaves_the_session_as_it_was(tmp_path, interrupt):
    backend = open_backend(str(tmp_path))
    with_side_files(backend, "s")
    before = state(backend, "s")

    def save():
        with claimed(backend, "s") as claim:
            claim.save_checkpoint(revision(backend, "s"), 2, b"new")

    assert interrupt(0, save)
    assert (state(backend, "s"), backend.checkpoints.load("s")) == (before, b"old")
    assert not interrupt(1, save)  # It is a single write.
    assert (state(backend, "s"), backend.checkpoints.load("s")) == (before, b"new")


@pytest.mark.slow
def test_what_a_harness_writes_after_a_crash_is_never_overwritten(tmp_path):
    backend = open_backend(f"jsonl://{tmp_path}")
    written = []
    for session_id in interruptions(backend, "replace-without-links", killed_at):
        if not (path := tmp_path / "--old--" / session_id / "session.v4.jsonl").exists():
            path.write_bytes(header(session_id) + log(5))
            backend.claim(session_id).release()
            written.append(sorted(content for *_, content in state(backend, session_id)[0]))
    assert written
    assert all(contents == [log(0), log(1), log(5), log(9)] for contents in written)


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [failed_at, killed_at])
@pytest.mark.parametrize("scheme", ["jsonl", "zstd"])
def test_an_interrupted_cut_loses_neither_the_tail_nor_its_whole_rows(tmp_path, scheme, interrupt):
    backend = open_backend(f"{scheme}://{tmp_path}")
    added = frames.compress(rows(1, 3))[:-2] if scheme == "zstd" else rows(1, 4)[:-2]
    tail = added if scheme == "zstd" else rows(3, 4)[:-2]

    def cut(session_id):
        with claimed(backend, session_id) as claim:
            claim.cut_tail(revision(backend, session_id))

    for number in count():
        create(backend, session_id := str(number), rows(0, 1))
        with open(backend.stat(session_id).live.location, "ab") as file:
            file.write(added)
        was_reached = interrupt(number, lambda id=session_id: cut(id))
        with backend.read(session_id) as reader:
            assert b"".join(reader.blocks()) == rows(0, 3)
        assert tail in [reader.torn_tail, *state(backend, session_id)[2]]
        if not was_reached:
            break
    assert (reader.torn_tail, number > 4) == (b"", True)


@pytest.mark.parametrize("kind", COMMITS)
def test_files_are_synced_before_they_get_a_name_and_names_before_a_commit_returns(tmp_path, monkeypatch, kind):
    backend = open_backend(str(tmp_path))
    prepare, act = COMMITS[kind]
    prepare(backend, "s")
    unsynced_files, unsynced_folders = set(), set()

    def watch(name, note):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *arguments: (note(*arguments), real(*arguments))[1])

    def synced(descriptor):
        for unsynced in (unsynced_files, unsynced_folders):
            unsynced.discard(os.fstat(descriptor).st_ino)

    def renamed(*paths):
        assert not unsynced_files
        unsynced_folders.update(os.stat(os.path.dirname(path)).st_ino for path in paths)

    watch("write", lambda descriptor, data: unsynced_files.add(os.fstat(descriptor).st_ino))
    watch("mkdir", lambda path, mode: os.path.exists(path) or renamed(path))
    watch("replace", renamed)
    watch("fsync", synced)
    watch("fdatasync", synced)
    act(backend, "s")
    assert (unsynced_files, unsynced_folders) == (set(), set())


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_lists_and_reads_every_state_that_a_kill_leaves(tmp_path):
    backend = open_backend(str(tmp_path / "all"))
    create_store(backend)
    root, shapes, expected = tmp_path / "distinct", set(), {}
    for kind in sorted(COMMITS.keys() - {"append", "fix-place", "fix-name"}):
        for session_id in interruptions(backend, kind, killed_at):
            names = {(project, re.sub(r"[0-9a-f]{16}", "", name)) for project, name, _ in files(backend, session_id)}
            found = state(backend, session_id)
            mark = found and json.loads(found[0][0][2])["time"]
            # The harness lists the whole root for each old session, so give it each arrangement of logs once.
            if (shape := (kind, mark, *sorted(name for name in names if "session" in name[1]))) not in shapes:
                shapes.add(shape)
                expected[session_id] = (kind, mark)
                for folder in Path(backend.location).glob(f"*/{session_id}"):
                    (root / folder.parent.name).mkdir(parents=True, exist_ok=True)
                    folder.rename(root / folder.parent.name / session_id)

    answers, hidden = harness.read(root), defaultdict(list)
    assert harness.listing(root).keys() == answers.keys()
    for session_id, (kind, mark) in expected.items():
        if session_id in answers:
            assert [event["time"] for event in answers[session_id]["events"]] == [mark]
        elif mark is not None:
            hidden[kind].append(session_id)
    assert hidden.keys() == BY_WAY_OF_NOTHING
    finished = [session_id for ids in hidden.values() for session_id in ids]
    for session_id in finished:
        open_backend(str(root)).claim(session_id).release()
    for session_id, answer in harness.read(root, *finished).items():
        assert [event["time"] for event in answer["events"]] == [expected[session_id][1]]
