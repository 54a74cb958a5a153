import pytest

import turnlog
from turnlog.adapters import deepseek


@pytest.fixture(autouse=True)
def _never_the_users_home(tmp_path, monkeypatch):
    monkeypatch.setenv("DSH_HOME", str(tmp_path / "home"))


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def connected(home, tmp_path):
    """An SQLite store that `home` is connected to."""
    assert deepseek.connect(tmp_path / "sessions.db", home).ok
    with turnlog.open(tmp_path / "sessions.db") as store:
        yield store
