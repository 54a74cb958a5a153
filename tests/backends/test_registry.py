"""From a location to a backend."""

import subprocess
import sys

import pytest

from turnlog.backends import open_backend, without_password
from turnlog.backends.registry import to_url
from turnlog.format.errors import ConfigError

PLUGIN = """
def open_it(url, options):
    return ("function", url, options)

class Store:
    @staticmethod
    def open(url, options):
        return ("method", url, options)
"""
ENTRY_POINTS = """
[turnlog.backends]
acme = acme_store:open_it
Nested = acme_store:Store.open [extra]
broken = acme_store_missing:open_it
file = acme_store:open_it
ftp = acme_store:open_it
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A package of someone else's, installed as pip would leave it."""
    site = tmp_path / "site"
    (info := site / "acme_store-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-store\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (site / "acme_store.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(site)
    yield
    sys.modules.pop("acme_store", None)


def test_a_plugin_is_loaded_on_first_use_and_gets_the_url_and_options(plugin):
    with pytest.raises(ConfigError):
        open_backend("other://place")
    assert "acme_store" not in sys.modules
    assert open_backend("acme://place?a=1", {"b": 2}) == ("function", "acme://place?a=1", {"b": 2})
    assert open_backend("ACME+driver://place") == ("function", "ACME+driver://place", {})
    assert open_backend("nested://place") == ("method", "nested://place", {})


def test_a_plugin_comes_before_fsspec_but_never_replaces_a_built_in(plugin, tmp_path):
    assert open_backend("ftp://place")[0] == "function"
    assert type(open_backend(f"file://{tmp_path}")).__module__.startswith("turnlog.backends.folder")


def test_a_plugin_that_cannot_be_loaded_is_named(plugin):
    with pytest.raises(ConfigError, match=r"broken:// cannot be loaded.*acme_store_missing"):
        open_backend("broken://place")


def test_an_unknown_scheme_lists_the_known_ones_and_hides_the_rest_of_the_url(plugin):
    with pytest.raises(ConfigError, match=r"unknown scheme mysql://.*acme.*s3.*sqlite.*fsspec") as caught:
        open_backend("mysql://user:hunter2@host/db")
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("location", "loaded"),
    [("sessions", []), ("sessions.db", ["sqlalchemy"]), ("memory://sessions", []), ("local://sessions", ["fsspec"])],
)
def test_only_the_libraries_of_the_backend_in_use_are_imported(tmp_path, location, loaded):
    program = (
        f"import sys, turnlog.backends; turnlog.backends.open_backend({location!r}).exists();"
        "print(*(name for name in ('fsspec', 'sqlalchemy', 's3fs', 'psycopg', 'pytest') if name in sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split() == loaded
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("location", "url"),
    [
        ("sessions", "file://{here}/sessions"),
        ("~/sessions", "file://{here}/home/sessions"),
        ("zstd://a/../b", "zstd://{here}/b"),
        ("jsonl://logs.db", "jsonl://{here}/logs.db"),
        ("Logs.SQLite3", "sqlite:///{here}/Logs.SQLite3"),
        ("file://logs.db", "sqlite:///{here}/logs.db"),
        ("s3://bucket/logs.db", "s3://bucket/logs.db"),
        ("simplecache::s3://bucket/logs", "simplecache::s3://bucket/logs"),
    ],
)
def test_a_local_path_becomes_an_absolute_url(tmp_path, monkeypatch, location, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert to_url(location) == url.format(here=tmp_path)


@pytest.mark.parametrize("location", ["", "zstd://", "a\0b"])
def test_what_is_no_location_is_refused(location):
    with pytest.raises(ConfigError, match="not a store's location"):
        open_backend(location)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:hunter2@host:5432/db", "postgresql://me:***@host:5432/db"),
        ("postgresql://:hunter2@host/db", "postgresql://:***@host/db"),
        ("postgresql://me@corp.example:hunter2@host/db", "postgresql://me@corp.example:***@host/db"),
        ("postgresql://me::hu/n@t:e\nr#2@host/db", "postgresql://me:***@host/db"),
        ("postgresql://me:hunter?key=2@host/db", "postgresql://me:***"),
        ("postgresql://host:5432/db?password=hunter@2", "postgresql://host:***"),
        ("postgresql://host/db?password=hunter2&user=me", "postgresql://host/db?password=***&user=me"),
        ("https://host/a.zip?X-Amz-Signature=hunter2&pwd=x", "https://host/a.zip?X-Amz-Signature=***&pwd=***"),
        ("zip://sessions::ftp://me:hunter2@host/a.zip", "zip://sessions::ftp://me:***@host/a.zip"),
        ("zip://sessions::/home/me@corp/a.zip", "zip://sessions::/home/me@corp/a.zip"),
        ("postgresql://me@host:5432/db", "postgresql://me@host:5432/db"),
    ],
)
def test_passwords_are_hidden(url, shown):
    assert without_password(url) == shown
