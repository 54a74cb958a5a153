from contextlib import closing

import pytest

from turnlog.backends.registry import open_backend


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.server)])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def backend(url):
    with closing(open_backend(url)) as backend:
        yield backend
