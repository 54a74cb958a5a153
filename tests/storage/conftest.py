import pytest

import turnlog
from tests.support.mappings import Lines
from turnlog.conversation import mappings


@pytest.fixture
def whole_reads(monkeypatch):
    """`whole_reads(store)` is a list that gains a session's id whenever the store reads its log from the start."""

    def watch(store):
        ids, read = [], store._backend.read

        def watched(session_id, **options):
            if options.get("after") is None:
                ids.append(session_id)
            return read(session_id, **options)

        monkeypatch.setattr(store._backend, "read", watched)
        return ids

    return watch


@pytest.fixture
def folder(tmp_path):
    """A plain folder, as a second store or for tests that touch its files."""
    with turnlog.open(f"jsonl://{tmp_path}/folder") as store:
        yield store


@pytest.fixture
def mapping(monkeypatch):
    """`mapping(event_type)` makes a mapping of lists of texts. What a test registers is forgotten after it."""
    monkeypatch.setattr(mappings, "_by_event_type", dict(mappings._by_event_type))
    return Lines
