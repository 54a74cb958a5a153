"""`candidates` gives a page from the indexes, and little more."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.sql import row_counts, run_sql, save_checkpoint
from turnlog.backends.records import ActivityQuery
from turnlog.backends.testing.logs import append, commit, create, delete, header_line, replace, rows


def found(backend, **query):
    return sorted(entry.id for entry in backend.index.candidates(ActivityQuery(**query)))


def test_candidates_are_the_page_at_most_one_more_and_those_of_unknown_activity(backend):
    chance = random.Random(0)
    sessions = {}
    for number in range(40):
        session_id, cwd = f"{chance.choice('aZé😀')}{number}", chance.choice(["/a", "/a/", "/b"])
        labels = {"all": "1", "user": chance.choice("12"), "pinned": chance.choice("123")}
        time = chance.choice([None, 1, 2, 2, 2, 3, 4, 5])
        create(backend, session_id, header=header_line(session_id, cwd=cwd))
        backend.labels.change(session_id, dict(list(labels.items())[:2]))
        if time is not None:
            save_checkpoint(backend, session_id, time)
        backend.labels.change(session_id, labels)
        sessions[session_id] = time, labels, cwd.rstrip("/")

    for _ in range(150):
        wanted = dict(chance.sample([("all", "1"), ("user", "1"), ("pinned", "2")], chance.randrange(4)))
        project, earliest, latest = (chance.choice([None, None, value]) for value in ("/a", 2, 4))
        after = chance.choice([None, (chance.randrange(1, 6), chance.choice(list(sessions)))])
        limit = chance.choice([None, 1, 5])
        matching = [
            (time, session_id)
            for session_id, (time, labels, cwd) in sessions.items()
            if wanted.items() <= labels.items() and project in (None, cwd)
        ]
        known = [row for row in matching if row[0] and (earliest or 0) <= row[0] <= (latest or 9)]
        page = sorted((row for row in known if after is None or row < after), reverse=True)[:limit]
        needed = {session_id for time, session_id in matching if time is None or (time, session_id) in page}
        given = found(
            backend, labels=wanted, project=project, earliest=earliest, latest=latest, after=after, limit=limit
        )
        assert needed <= set(given)
        assert len(given) <= len(needed) + 1


def test_ids_too_long_for_the_index_are_never_left_off_their_page(backend):
    names = ["x" * 3000 + letter for letter in "dabc"]
    for name in names:
        create(backend, name)
        save_checkpoint(backend, name, 1)
    assert max(names) in found(backend, limit=1)
    assert min(names) in found(backend, limit=1, after=(1, sorted(names)[1]))


def test_every_change_of_the_live_log_makes_its_activity_unknown(backend):
    create(backend, "s")
    backend.labels.change("s", {"user": "7"})
    for change in (
        lambda: append(backend, "s", rows(0, 1)),
        lambda: replace(backend, "s"),
        lambda: replace(backend, "s", discard_displaced=True),
        lambda: commit(backend, "s", live=backend.stat("s").backups[0]),
    ):
        save_checkpoint(backend, "s", 5)
        assert found(backend, earliest=6) == found(backend, labels={"user": "7"}, earliest=6) == []
        change()
        assert backend.stat("s").last_active is None
        assert found(backend, earliest=6) == found(backend, labels={"user": "7"}, earliest=6) == ["s"]


def test_labels_that_are_set_beside_a_writer_get_its_latest_activity(backend, url):
    create(backend, "s")
    with ThreadPoolExecutor(1) as pool:
        for number in range(30):
            labelling = pool.submit(backend.labels.change, "s", {str(number): "x"})
            save_checkpoint(backend, "s", number)
            labelling.result()
            assert run_sql(url, "SELECT DISTINCT last_active FROM turnlog_labels") == [(number,)]


def test_the_longest_labels_are_kept_and_go_with_their_session(backend, url):
    chance = random.Random(0)
    name, value, session_id = (
        "".join(chr(chance.randrange(0x10000, 0x20000)) for _ in range(n)) for n in (128, 1024, 300)
    )
    labels = {name: value, '"\\\n': "'%s\x01"}
    create(backend, session_id)
    backend.labels.change(session_id, labels)
    save_checkpoint(backend, session_id, 1, b"checkpoint")
    assert [entry.labels for entry in backend.index.candidates(ActivityQuery(labels=labels))] == [labels]
    delete(backend, session_id)
    assert set(row_counts(url).values()) == {0}
