import shutil

import pytest

import turnlog
from tests.cli.running import EXAMPLES


@pytest.fixture
def filled(store):
    """The example sessions, on each local backend."""
    with turnlog.open(EXAMPLES) as examples:
        assert turnlog.copy(examples, store).ok
    return store


@pytest.fixture
def folder(tmp_path):
    """The example sessions in a plain folder, for what does not depend on the backend."""
    return shutil.copytree(EXAMPLES, tmp_path / "examples")
