"""The work of a call does not grow with the store, and the caches behind that never change an answer."""

import os
import random
import shutil
from contextlib import contextmanager

import pytest

import turnlog
from tests.support.folders import plant
from turnlog.backends.contract import children_of
from turnlog.backends.folder import stamps
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import append, create, delete, header_line, ids, replace, rows
from turnlog.format.errors import BackendError, SessionExistsError


@contextmanager
def counting_calls():
    """Gives a list with an item for each path that is looked at."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "lstat", "scandir", "listdir", "open"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda *args, real=real, **options: calls.append(args) or real(*args, **options))
        yield calls


def header(session_id, parent=None, cwd=None):
    subagent = {"parentSession": parent, "origin": "subagent"} if parent else {}
    return header_line(session_id, **subagent, **({"cwd": cwd} if cwd else {}))


def plant_projects(root, count):
    for number in range(count):
        plant(root, f"--{number}--/s{number}/session.v4.jsonl", header(f"s{number}", cwd=f"/{number}"))


@pytest.fixture
def exact_clock(monkeypatch):
    """Trust a folder's time at once, as if the test waited between its steps."""
    monkeypatch.setattr(stamps, "_FINE_TICK_NS", -(10**9))
    monkeypatch.setattr(stamps, "_COARSE_TICK_NS", -(10**9))


@pytest.mark.slow
def test_copying_into_many_projects_takes_the_same_work_for_each_session(tmp_path):
    def calls_for_each(count):
        plant_projects(tmp_path / f"a{count}", count)
        source, target = turnlog.open(tmp_path / f"a{count}"), turnlog.open(tmp_path / f"b{count}")
        with counting_calls() as calls:
            assert turnlog.copy(source, target).totals == {"copied": count}
        return len(calls) / count

    assert calls_for_each(300) < 1.25 * calls_for_each(100)


def test_a_job_among_many_projects_still_finds_ids_that_are_taken_or_hidden(backend, root):
    plant_projects(root, 40)
    job = backend.folder.with_known_locations({})
    create(job, "mine", header=header("mine", cwd="/1"))
    for session_id in ("s7", "mine"):
        with pytest.raises(SessionExistsError):
            create(job, session_id)
    create(backend, "rivals", header=header("rivals", cwd="/2"))
    with pytest.raises(SessionExistsError):
        create(job, "rivals", header=header("rivals", cwd="/2"))
    assert job.stat("rivals") == backend.stat("rivals")
    (root / "--away--").symlink_to("nowhere")
    with pytest.raises(BackendError, match="is a link to"):
        create(backend.folder.with_known_locations({}), "new")


def test_writing_to_a_session_looks_at_no_other(root):
    for session_id in "abc":
        plant(root, f"_no-cwd/{session_id}/session.v4.jsonl", header(session_id))
    with counting_calls() as calls:
        append(open_backend(str(root)), "a", rows(0, 1))
        replace(open_backend(str(root)), "a")
    assert not [path for path, *_ in calls if os.path.basename(str(path)) in ("b", "c")]


def test_a_loop_of_deletes_reads_each_header_once(tmp_path, exact_clock):
    def calls_for_each(count):
        for number in range(count):
            plant(tmp_path / str(count), f"_no-cwd/s{number}/session.v4.jsonl", header(f"s{number}"))
        backend = open_backend(str(tmp_path / str(count)))
        with counting_calls() as calls:
            for number in range(count):
                assert not children_of(backend, f"s{number}")
                delete(backend, f"s{number}")
        return len(calls) / count

    assert calls_for_each(60) < 1.1 * calls_for_each(10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_children_are_those_of_a_fresh_listing_whatever_others_do(backend, root, monkeypatch, seed):
    """The clock is the real one, but for a pause before some steps, after which the cache trusts the times."""
    choices, other, names = random.Random(seed), open_backend(f"jsonl://{root}"), "abcde"
    monkeypatch.setattr(stamps, "_FINE_TICK_NS", 12_000_000)
    other.folder.create()
    for _ in range(40):
        session_id, parent = choices.choice(names), choices.choice([None, "a", "b"])
        line = header(session_id, parent, choices.choice(["/x", "/y"]))
        if session_id in ids(other):
            if choices.random() < 0.5:
                replace(other, session_id, header=line)
            else:
                delete(other, session_id)
                if choices.random() < 0.5:
                    create(other, session_id, header=line)
        else:
            create(other, session_id, header=line)
        if choices.random() < 0.5:
            stamps.time.sleep(0.015)
        for asked in "ab":
            assert sorted(children_of(backend, asked), key=repr) == sorted(
                [e for e in other.list() if e.inspection.header and e.inspection.header.subagent_of == asked], key=repr
            )


def test_a_subagent_is_found_once_the_harness_has_put_a_log_in_its_folder(backend, root, exact_clock):
    create(backend, "parent")
    (root / "_no-cwd/kid").mkdir()
    assert not children_of(backend, "parent")
    plant(root, "_no-cwd/kid/session.v4.jsonl", header("kid", "parent"))
    assert [entry.id for entry in children_of(backend, "parent")] == ["kid"]
    shutil.rmtree(root / "_no-cwd/kid")
    assert not children_of(backend, "parent")
