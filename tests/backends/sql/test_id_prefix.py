"""An SQL store finds the sessions whose ids have a prefix without listing the others."""

import pytest

import turnlog
from turnlog.backends import ActivityQuery

WANTED = ["a.b.", "a.b.c", "a.b.Z", "a.b.文", "a.b.\0", "a.b." + "x" * 400]
OTHERS = ["a.b", "a.bc", "ab.c", "A.b.c", "a.c.d", "a-b.c", "z\0"]


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.server)])
def test_only_those_with_the_prefix_are_fetched(kind, request, tmp_path):
    with turnlog.open(tmp_path / "s.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")) as store:
        for session_id in WANTED + OTHERS:
            store.create(session_id).close()
        found = store._backend.index.candidates(ActivityQuery(id_prefix="a.b."))
        assert sorted(entry.id for entry in found) == sorted(WANTED)
