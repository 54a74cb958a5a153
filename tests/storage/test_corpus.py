"""Upgrades and forks of real logs, as the official harness sees them."""

from collections import defaultdict
from itertools import pairwise

import pytest

import turnlog
from tests.support import harness
from tests.support.logs import snapshot

pytestmark = harness.needs_harness
GROUPS = ["recorded", "upstream", "rules"]


def cases(corpus, group):
    return sorted(path for path in (corpus / group).iterdir() if path.is_dir())


def upgraded_roots(corpus, group, scratch):
    """Each session that opens, upgraded. Cases share a folder unless their ids clash, as each costs a harness start."""
    roots = defaultdict(dict)
    for case in cases(corpus, group):
        with turnlog.open(case) as source:
            sessions = {o.id: source.read(o.id) for o in turnlog.verify(source) if o.ok}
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
            children = {}
            for at in (0, 5, 11, 14, 17, 30, None):
                ids = [each for each, session in sessions.items() if (at or 0) < len(session.events)]
                for session_id, theirs in (harness.fork(root, *ids, at=at) if ids else {}).items():
                    ours = store.fork(session_id, len(sessions[session_id].events) - 1 if at is None else at)
                    events = comparable([event.to_dict() for event in ours.events], ours.seed_length)
                    assert events == comparable(theirs["events"], theirs["inheritedEventCount"]), (session_id, at)
                    assert ours.seed_length == theirs["inheritedEventCount"]
                    own = {"id": ours.id, "createdAt": ours.header.created_at, "delegationDepth": 0}
                    assert ours.header.to_dict() == theirs["header"] | own
                    children[ours.id] = ours
            last_ones = list(children)[-2 * len(sessions) :]
            assert all(answer["ok"] for answer in harness.read(root, *last_ones).values())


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
    for source, target in pairwise(stores):
        assert turnlog.copy(source, target).totals == {"copied": len(first.list())}
    assert snapshot(last) == snapshot(first)
    forks = [{entry.id: entry.fork for entry in store.backend.list()} for store in (first, last)]
    assert forks[0] == forks[1]
    assert sum(map(bool, forks[0].values())) > 10
    for store in stores:
        store.close()


@pytest.mark.parametrize("name", ["sessions.db", "sessions-schema15.db"])
def test_a_retired_database_is_copied_as_its_twin_folder_reads(corpus, store, name):
    with turnlog.open(corpus / "retired-sqlite" / name) as old, turnlog.open(corpus / "retired-sqlite/jsonl") as twin:
        assert turnlog.copy(old, store, upgrade=True).totals == {"copied": 3}
        assert [store.read(info.id) for info in store.list()] == [twin.read(info.id) for info in twin.list()]
