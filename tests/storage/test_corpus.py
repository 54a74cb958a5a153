"""Upgrades and forks of real logs, as the official harness sees them."""

from collections import defaultdict
from itertools import pairwise

import pytest

import turnlog
from tests.support import harness
from tests.support.logs import snapshot, stored

pytestmark = [harness.needs_harness, pytest.mark.slow]
GROUPS = ["recorded", "upstream", "rules"]


def cases(corpus, group):
    return sorted(path for path in (corpus / group).iterdir() if path.is_dir())


def upgraded_roots(corpus, group, scratch):
    """Each session that opens, upgraded. Cases share a folder unless their ids clash, as each costs a harness start."""
    roots = defaultdict(dict)
    for case in cases(corpus, group):
        with turnlog.open(case) as source:
            sessions = {o.id: source.read(o.id) for o in turnlog.verify(source) if o.status != "refused"}
            root = next(root for n in range(999) if sessions.keys().isdisjoint(roots[root := scratch / str(n)]))
            with turnlog.open(root) as target:
                turnlog.copy(source, target, sessions)
                turnlog.upgrade(target)
            roots[root] |= sessions
    return {root: sessions for root, sessions in roots.items() if sessions}


def comparable(events, seed_length):
    for event in events[seed_length:]:
        if event["type"] == "tool/result":
            event["data"]["message"]["content"][0]["text"] = "the wording is free"
    return events


@pytest.mark.parametrize("group", GROUPS)
def test_upgrades_and_forks_are_what_the_harness_would_make(corpus, group, tmp_path):
    for root, sessions in upgraded_roots(corpus, group, tmp_path).items():
        answers = harness.read(root, *sessions)
        for session_id, session in sessions.items():
            assert answers[session_id].get("events") == [event.to_dict() for event in session.events], session_id
            assert answers[session_id]["inheritedEventCount"] == session.seed_length

        with turnlog.open(root) as store:
            assert {store.stat(session_id).status for session_id in sessions} == {"current"}
            children = []
            for session_id, answer in harness.fork(root, *sessions, at=[0, 5, 11, 14, 17, -6, -1]).items():
                assert answer["children"] or not sessions[session_id].events
                for theirs in answer["children"]:
                    seed_length = theirs["inheritedEventCount"]
                    ours = store.fork(session_id, seed_length - 1)
                    events = comparable([event.to_dict() for event in ours.events], ours.seed_length)
                    assert events == comparable(theirs["events"], seed_length), (session_id, seed_length)
                    assert ours.seed_length == seed_length
                    own = {"id": ours.id, "createdAt": ours.header.created_at, "delegationDepth": 0}
                    assert ours.header.to_dict() == theirs["header"] | own
                    children.append(ours.id)
            assert all(answer["ok"] for answer in harness.read(root, *children).values())


def test_the_corpus_goes_through_every_backend_and_back_unchanged(corpus, tmp_path, postgres_url, s3_url):
    stops = [tmp_path / "first", tmp_path / "second.db", postgres_url, s3_url, f"jsonl://{tmp_path}/last"]
    stores = [turnlog.open(location) for location in stops]
    first, last, seen = stores[0], stores[-1], set()
    for case in (case for group in GROUPS for case in cases(corpus, group)):
        with turnlog.open(case) as source:
            readable = [info.id for info in source.list() if info.header]
            turnlog.copy(source, first, [each for each in readable if each not in seen])  # A few ids recur.
            seen.update(readable)
    for info in first.list():
        if info.header.is_seeded and turnlog.verify(first, [info.id]).ok:
            first.fork(info.id)
            first.upgrade(info.id)
    # The corpus has logs with images, but not the images.
    lacking = sum(b'"attachmentId":"sha256:' in stored(first, info.id) for info in first.list())
    for source, target in pairwise(stores):
        assert turnlog.copy(source, target).totals == {"copied": len(first.list()) - lacking, "incomplete": lacking}
    assert snapshot(last) == snapshot(first)
    forks = [{entry.id: entry.fork for entry in store._backend.list()} for store in (first, last)]
    assert forks[0] == forks[1]
    assert sum(map(bool, forks[0].values())) > 10
    for store in stores:
        store.close()


@pytest.mark.parametrize("name", ["sessions.db", "sessions-schema15.db"])
def test_a_retired_database_is_copied_as_its_twin_folder_reads(corpus, store, name):
    with turnlog.open(corpus / "retired-sqlite" / name) as old, turnlog.open(corpus / "retired-sqlite/jsonl") as twin:
        assert turnlog.copy(old, store, upgrade=True).totals == {"copied": 3}
        assert [store.read(info.id) for info in store.list()] == [twin.read(info.id) for info in twin.list()]
