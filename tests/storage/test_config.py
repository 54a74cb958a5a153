import os

import pytest

import turnlog

CONFIG = """
default = "main"

[stores]
archive = "jsonl://archive"

[stores.main]
url = "sqlite:///data/main.db"
event_types = ["acme/thing"]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path / "deep")
    monkeypatch.delenv("TURNLOG_STORE", raising=False)
    return tmp_path


def url(*location):
    with turnlog.open(*location) as store:
        return store.settings.url


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("turnlog.toml", CONFIG),
        ("turnlog.toml", "\ufeff" + CONFIG.replace("\n", "\r\n")),
        ("pyproject.toml", "[tool.turnlog]" + CONFIG.replace("[stores", "[tool.turnlog.stores")),
    ],
)
def test_named_stores_are_found_from_below_with_paths_relative_to_the_file(project, name, text):
    (project / name).write_bytes(text.encode())
    (project / "deep" / "pyproject.toml").write_text("[tool.other]")
    assert url() == url("@main") == f"sqlite:///{project}/data/main.db"
    assert url("@archive") == f"jsonl://{project}/archive"
    with turnlog.open(event_types=["acme/more"]) as store:
        assert store.settings.event_types == {"acme/thing", "acme/more"}


def test_the_environment_overrides_the_default(project, monkeypatch):
    monkeypatch.setenv("TURNLOG_STORE", "here.db")
    assert url() == f"sqlite:///{project}/deep/here.db"
    (project / "turnlog.toml").write_text(CONFIG)
    monkeypatch.setenv("TURNLOG_STORE", "@archive")
    assert url() == url("@archive")


def test_secrets_come_from_the_environment_and_are_never_shown(monkeypatch):
    table = {"url": "postgresql://me:${SECRET}@${HOST}/db"}
    monkeypatch.setenv("HOST", "127.0.0.1:1")
    with pytest.raises(turnlog.ConfigError, match="SECRET"):
        turnlog.open(table)
    monkeypatch.setenv("SECRET", "p@ss/${HOST}")
    settings = turnlog.config.resolve(table)
    assert settings.url == "postgresql://me:p%40ss%2F%24%7BHOST%7D@127.0.0.1:1/db"
    assert "ss" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('defualt = "a"', "defualt"),
        ("default = 3", "default"),
        ('[stores.a]\nurl = "x"\nevent_type = []', "store 'a'.*event_type"),
        ('[stores.a]\nurl = "x"\nevent_types = "one"', "event_types"),
        ("[stores.a]\nurl = 3", "url"),
        ("[stores.a]\noptions = {}", "url"),
        ('[stores.a]\nurl = "x"\noptions = {level = 3}', "level"),
        ('default = "b"\nstores = {a = "x"}', "no store 'b'. It has: 'a'"),
        ('stores = {a = "x", b = "y"}', "no default"),
        ('stores = {a = "nope://x"}', "unknown scheme"),
        ("stores = ", "cannot be read as TOML"),
    ],
)
def test_a_mistake_is_named(project, text, complaint):
    (project / "turnlog.toml").write_text(text)
    with pytest.raises(turnlog.ConfigError, match=complaint):
        turnlog.open()


@pytest.mark.parametrize(("location", "complaint"), [(None, "no store is configured"), ("", "not a store"), (3, "int")])
def test_a_location_is_needed(location, complaint):
    with pytest.raises(turnlog.ConfigError, match=complaint):
        turnlog.open(location)


def test_a_url_given_in_place_of_a_stores_name_keeps_its_password_hidden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TURNLOG_STORE", raising=False)
    (tmp_path / "turnlog.toml").write_text('default = "postgresql://me:hunter2@127.0.0.1/db"')
    with pytest.raises(turnlog.ConfigError, match=r"no store 'postgresql://me:\*\*\*@"):
        turnlog.open()


@pytest.mark.parametrize(
    "mistyped",
    [
        " postgresql://u:hunter2@h/d",
        '"s3://u:hunter2@h"',
        "postgresql:/u:hunter2@h/d",
        "postgresql//u:hunter2@h/d",
        "u:hunter2@h/d",
        "host=h password=hunter2",
    ],
)
def test_a_mistyped_url_is_no_folder_and_is_not_shown(mistyped):
    with pytest.raises(turnlog.ConfigError, match="mistyped") as refusal:
        turnlog.open(mistyped)
    assert "hunter2" not in str(refusal.value)
    assert turnlog.config.resolve(f"./{mistyped}").url.startswith("file://")


def test_a_password_among_the_parameters_is_escaped_too(monkeypatch):
    monkeypatch.setenv("SECRET", "a&b=c")
    url = turnlog.config.resolve({"url": "postgresql://h/d?password=${SECRET}&sslmode=require"}).url
    assert url == "postgresql://h/d?password=a%26b%3Dc&sslmode=require"


@pytest.mark.parametrize("scheme", ["sqlite", "SQLite", "sqlite+pysqlite"])
def test_every_spelling_of_an_sqlite_url_starts_at_the_config_file(project, scheme):
    (project / "turnlog.toml").write_text(f'stores.a = "{scheme}:///x.db"')
    assert url() == f"sqlite:///{project}/x.db"


as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@as_root
@pytest.mark.parametrize("name", ["turnlog.toml", "pyproject.toml"])
def test_another_users_config_is_refused_unless_it_is_named(project, monkeypatch, name):
    monkeypatch.delenv("SUDO_UID", raising=False)
    (project / name).write_text(("[tool.turnlog]\n" if name == "pyproject.toml" else "") + 'stores.a = "theirs"')
    os.chown(project / name, 65534, 65534)
    for location in (None, "@a"):
        with pytest.raises(turnlog.ConfigError, match=f"{name} belongs to another user.*TURNLOG_CONFIG"):
            turnlog.open(location)
    for variable, value in (("TURNLOG_CONFIG", f"../{name}"), ("SUDO_UID", "65534")):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert url() == f"file://{project}/theirs"


@as_root
def test_another_users_link_is_refused_but_their_unrelated_pyproject_is_passed_over(project, monkeypatch):
    monkeypatch.delenv("SUDO_UID", raising=False)
    (project / "turnlog.toml").write_text('stores.a = "mine"')
    (project / "deep/pyproject.toml").write_text("[tool.other]")
    os.chown(project / "deep/pyproject.toml", 65534, 65534)
    assert url() == f"file://{project}/mine"
    (project / "deep/turnlog.toml").symlink_to(project / "turnlog.toml")
    os.lchown(project / "deep/turnlog.toml", 65534, 65534)
    with pytest.raises(turnlog.ConfigError, match="another user"):
        turnlog.open()
