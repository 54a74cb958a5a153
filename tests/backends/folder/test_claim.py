"""A claim belongs to one process, and gives back all that it holds."""

import gc
import os

import pytest

from turnlog.backends.testing.logs import append, body, change, claimed, create, header_line, rows
from turnlog.format.errors import SessionLockedError


def in_a_forked_child(work):
    """Whether it returned True there."""
    if not (child := os.fork()):
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_a_forked_child_that_releases_the_claim_leaves_its_parent_the_lock(backend):
    at = create(backend, "s")
    with claimed(backend, "s") as claim:
        at = claim.append(rows(0, 1), at)
        staged = claim.stage(header_line("s"), [rows(0, 3)])

        assert in_a_forked_child(lambda: claim.release() is None)
        with pytest.raises(SessionLockedError):
            backend.claim("s")
        claim.commit(change(at, live=staged))
    assert body(backend, "s") == rows(0, 3)


@pytest.mark.slow
def test_a_dropped_claim_leaves_no_descriptor_lock_or_temporary_file(backend, root):
    at = create(backend, "s")
    gc.collect()
    before = os.listdir("/dev/fd")
    claim = backend.claim("s")
    claim.append(rows(0, 1), at)
    claim.stage(header_line("s"), [])
    del claim
    gc.collect()
    assert len(os.listdir("/dev/fd")) == len(before)
    assert sorted(os.listdir(root / "_no-cwd/s")) == ["session.lock", "session.v4.jsonl"]
    append(backend, "s", rows(1, 2))
