import pytest

from turnlog.backends.objects import claim


@pytest.fixture
def eager_pruning(monkeypatch):
    """Every writer prunes as it closes, so that a record's number is free again as early as it can be."""
    monkeypatch.setattr(claim, "_WORTH_PRUNING", 0)
