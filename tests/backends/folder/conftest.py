import pytest

from turnlog.backends.registry import open_backend


@pytest.fixture
def root(tmp_path):
    return tmp_path / "home" / "sessions"


@pytest.fixture
def backend(root):
    return open_backend(f"jsonl://{root}")
