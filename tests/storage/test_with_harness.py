"""turnlog and the official harness take turns on one sessions folder."""

import json

import pytest

import turnlog
from tests.support import harness
from tests.support.logs import plant, turn, turns, types

pytestmark = [harness.needs_harness, pytest.mark.slow]


def created(store, cwd):
    with store.create("s", cwd=cwd) as writer:
        writer.extend(turn(1, says="earlier"))


def upgraded(version):
    def prepare(store, cwd):
        plant(store, "s", version, turn(1, version=version, says="earlier"), cwd=cwd)
        store.upgrade("s")

    return prepare


def forked_in_mid_step(store, cwd):
    plant(store, "parent", 0, turns(2, version=0, says="earlier"), cwd=cwd)
    store.fork("parent", at=13, child_id="s")


@pytest.mark.parametrize(
    ("prepare", "scheme"),
    [(created, "zstd"), (created, "jsonl"), (upgraded(0), "zstd"), (upgraded(3), "zstd"), (forked_in_mid_step, "zstd")],
    ids=["created", "created-plain", "upgraded-v0", "upgraded-v3", "forked"],
)
def test_the_harness_continues_our_session_and_we_read_what_it_added(tmp_path, prepare, scheme):
    root = tmp_path / "sessions"
    with turnlog.open(f"{scheme}://{root}") as store:
        prepare(store, str(tmp_path))
        before = store.read("s")
        sent = json.dumps(harness.resume(root, "s", "And now?")["messages"])
        assert 0 < sent.index("earlier 1") < sent.index("tool_result") < sent.index("And now?")
        after = store.read("s", recovery="strict")
        assert (after.events[: len(before.events)], after.seed_length) == (before.events, before.seed_length)
        assert "turn/end" in types(after.events[len(before.events) :])
        assert after.messages() == harness.read(root, "s")["s"]["messages"]
        assert turnlog.verify(store)["s"].notes == ()


def test_the_lock_holds_both_ways(tmp_path):
    with turnlog.open(tmp_path) as store:
        with store.create("s"), pytest.raises(harness.Refused, match="Owned"), harness.hold(tmp_path, "s"):
            pass
        with harness.hold(tmp_path, "s"):
            for attempt in (store.resume, store.delete, lambda session_id: store.move(session_id, "/new")):
                with pytest.raises(turnlog.SessionLockedError):
                    attempt("s")
            assert store.read("s").events == ()
        store.resume("s").close()
