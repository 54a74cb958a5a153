import pytest

from turnlog.backends.objects import claim, journal


@pytest.fixture(autouse=True)
def no_look_is_spared(monkeypatch):
    """Otherwise the requests that a write makes would depend on how fast the server happens to be."""
    monkeypatch.setattr(journal, "_FREE_LOOK_SECONDS", float("inf"))


@pytest.fixture
def eager_pruning(monkeypatch):
    """Every writer prunes as it closes, so that a record's number is free again as early as it can be."""
    monkeypatch.setattr(claim, "_WORTH_PRUNING", 0)
