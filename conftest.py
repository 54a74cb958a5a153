"""Fixtures for the whole suite."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import turnlog

pytest_plugins = ["tests.support.postgres", "tests.support.s3"]

# Property tests give the same verdict on every run, however slow the machine.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Otherwise Hypothesis also draws the constants of whichever of our modules the tests before it happen to have imported.
providers.is_local_module_file = lambda path: False

LOCAL = {"jsonl": "jsonl://{}/sessions", "zstd": "zstd://{}/sessions", "sqlite": "sqlite:///{}/sessions.db"}
SERVERS = {"postgres": "postgres_url", "s3": "s3_url"}
SERVER_FIXTURES = {"postgres_server", "s3_server"}
# The conformance kit has no marks of ours, since other projects run it. Its slow tests have one of these in their name.
SLOW_IN_KIT = ("killed", "processes_racing", "a_large_log")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Mark as `server` every test that uses a server's fixture, directly or by a parameter that names the backend.

    Also mark the kit's slow tests.
    """
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        named = {value for value in parameters if isinstance(value, str)}
        if SERVER_FIXTURES.intersection(item.fixturenames) or named & {*SERVERS, *SERVERS.values()}:
            item.add_marker(pytest.mark.server)
        if item.function.__module__.startswith("turnlog.") and any(word in item.name for word in SLOW_IN_KIT):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def corpus():
    """Logs that the official harness wrote or judged. They are not ours to ship, so they lie beside the checkout."""
    path = Path(__file__).resolve().parents[1] / "shared" / "corpus"
    if not path.is_dir():
        pytest.skip("the reference corpus is not beside the checkout")
    return path


@pytest.fixture(params=LOCAL)
def location(request, tmp_path):
    """Where a store could be, on each local backend."""
    return LOCAL[request.param].format(tmp_path)


@pytest.fixture(params=[*LOCAL, *SERVERS])
def any_location(request, tmp_path):
    """The same on every backend, those with a server too."""
    if request.param in SERVERS:
        return request.getfixturevalue(SERVERS[request.param])
    return LOCAL[request.param].format(tmp_path)


@pytest.fixture
def store(location):
    with turnlog.open(location) as store:
        yield store


@pytest.fixture
def any_store(any_location):
    with turnlog.open(any_location) as store:
        yield store
