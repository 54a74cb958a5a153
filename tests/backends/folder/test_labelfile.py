"""Labels in a folder: their stored form, damage, and changing them beside other work."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import turnlog
from tests.support import harness
from tests.support.folders import plant, tree
from tests.support.meanwhile import just_before
from turnlog.backends import osfiles
from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import claimed, create, delete, header_line, replace
from turnlog.format.errors import CorruptLogError, SessionNotFoundError

SAMPLE = (Path(__file__).parent / "stored" / "turnlog.labels").read_bytes()
LABELS = {"user": "7", "title": 'Über "x"\n✓', "pinned": "1"}


@pytest.mark.parametrize("stored", [SAMPLE, b"\xef\xbb\xbf" + SAMPLE.replace(b"\n", b"\r\n\r\n")])
def test_the_pinned_sample_is_read_and_written(backend, root, stored):
    create(backend, "s")
    plant(root, "_no-cwd/s/turnlog.labels", stored)
    assert backend.stat("s").labels == LABELS
    backend.labels.change("s", {"absent": None})
    assert (root / "_no-cwd/s/turnlog.labels").read_bytes() == SAMPLE
    assert tree(root) == ["_no-cwd/s/session.v4.jsonl", "_no-cwd/s/turnlog.labels"]


@pytest.mark.parametrize("stored", [b"", b"{", b"{}", b'{"labels":{"a":1}}', b"\xff", b"[" * 9999], ids=range(6))
def test_damaged_labels_are_an_error_for_that_session(backend, root, stored):
    create(backend, "s")
    create(backend, "t")
    path = plant(root, "_no-cwd/s/turnlog.labels", stored)
    with pytest.raises(CorruptLogError, match="labels"):
        backend.labels.change("s", {"a": "1"})
    report = turnlog.verify(turnlog.open(root))
    assert (report["t"].ok, report["s"].ok, "turnlog.labels" in report["s"].reason) == (True, False, True)
    assert path.read_bytes() == stored
    delete(backend, "s")
    assert tree(root) == ["_no-cwd/t/session.v4.jsonl"]


@pytest.mark.parametrize("call", ["open_file", "write_all", "rename", "sync_folder"])
def test_a_session_that_moves_while_it_is_labelled_gets_the_label(backend, root, call):
    create(backend, "s")
    backend.labels.change("s", {"a": "1"})
    with just_before(osfiles, call, lambda: replace(backend, "s", header=header_line("s", cwd="/new"))):
        backend.labels.change("s", {"b": "2"})
    entry = backend.stat("s")
    assert (entry.inspection.header.cwd, entry.labels, os.listdir(root / "_no-cwd")) == (
        "/new",
        {"a": "1", "b": "2"},
        [],
    )


def test_labellers_beside_moves_lose_nothing(backend, root):
    create(backend, "s")

    def keep_labelling(prefix):
        for number in range(20):
            open_backend(str(root)).labels.change("s", {f"{prefix}{number}": "x"})

    with ThreadPoolExecutor(2) as pool:
        labellers = [pool.submit(keep_labelling, prefix) for prefix in "ab"]
        for number in range(10):
            replace(backend, "s", header=header_line("s", cwd=f"/{number}"))
        for labeller in labellers:
            labeller.result()
    assert len(backend.stat("s").labels) == 40


def test_no_label_outlives_a_deletion(backend, root):
    def keep_labelling():
        with suppress(SessionNotFoundError):
            while True:
                backend.labels.change("s", {"a": "1"})

    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            create(backend, "s")
            labeller = pool.submit(keep_labelling)
            while not (backend.stat("s").labels or labeller.done()):
                pass
            delete(backend, "s")
            labeller.result()
            assert (tree(root), backend.list()) == ([], [])


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_does_not_notice_labels_or_a_checkpoint(backend, root):
    at = create(backend, "s", header=header_line("s", cwd="/w"))
    before = harness.read(root)
    with claimed(backend, "s") as claim:
        claim.save_checkpoint(at, 1, b"state")
    with harness.hold(root, "s"):
        backend.labels.change("s", LABELS)
    for name in ("turnlog.labels.lock", "turnlog.labels.new"):
        plant(root, f"--w--/s/{name}", b"")
    assert harness.read(root) == before
    assert (before["s"]["events"], backend.stat("s").labels, backend.checkpoints.load("s")) == ([], LABELS, b"state")
