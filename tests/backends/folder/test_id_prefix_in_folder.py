"""A folder finds the sessions whose ids have a prefix without opening the others."""

import turnlog
from turnlog.backends import ActivityQuery


def test_only_those_with_the_prefix_are_opened(tmp_path):
    wanted = ["a b.", "a b.c", "a b.文"]
    with turnlog.open(tmp_path) as store:
        for number, session_id in enumerate([*wanted, "a b", "a bc", "b.c"]):
            store.create(session_id, cwd=f"/project{number % 2}").close()
        found = store._backend.index.candidates(ActivityQuery(id_prefix="a b."))
        assert sorted(entry.id for entry in found) == wanted
