"""Connecting and disconnecting a home, through the library and the command. No harness runs here."""

import json
import shutil
import stat
from pathlib import Path

import pytest

import turnlog
from tests.cli.running import objects, run
from tests.support.logs import EXAMPLES, files, note, plant, snapshot, statuses
from turnlog.adapters import deepseek
from turnlog.home import Home

MINE = "# Mine.\n- id: system-prompt\n  config:\n    personaPrefix: !!js process.env.PERSONA\n"


@pytest.fixture
def home(home):
    shutil.copytree(EXAMPLES, home / "sessions")
    (home / "cordis.patch.yml").write_text(MINE)
    return home


@pytest.mark.slow
def test_the_commands_say_what_they_did_and_can_be_run_twice(home, tmp_path):
    patch_file, kept = home / "cordis.patch.yml", f"the harness keeps its sessions in sqlite:///{tmp_path}/s.db"
    said = run("connect", "s.db", cwd=tmp_path, DSH_HOME=str(home)).stdout.splitlines()
    aside = f"what the folder held is set aside in {home}/sessions.set-aside"
    assert said[-4:] == ["7 sessions: 7 copied", f"added the plugin to {patch_file}", aside, kept]
    patched = patch_file.read_text()
    assert patched.startswith(MINE)
    said = run("connect", tmp_path / "s.db", "--home", home, DSH_HOME=str(tmp_path / "other")).stdout.splitlines()
    assert said == [f"the plugin is already in {patch_file}", aside, kept]
    assert patch_file.read_text() == patched

    with turnlog.open(tmp_path / "s.db") as store:
        store.create("new").close()
    assert "new" in objects("ls", cwd=tmp_path, DSH_HOME=str(home))  # Not the folder that the harness no longer uses.
    said = run("disconnect", "--home", home).stdout.splitlines()
    assert deepseek.connected_store() is None
    kept = f"the harness keeps its sessions in {home / 'sessions'}"
    assert said[-3:] == ["8 sessions: 7 unchanged, 1 copied", f"removed the plugin from {patch_file}", kept]
    assert patch_file.read_text() == MINE and not (home / "turnlog.json").exists()
    assert run("disconnect", "--home", home).stdout.splitlines() == [f"the plugin is not in {patch_file}", kept]


@pytest.mark.slow
def test_a_session_that_cannot_be_copied_leaves_the_home_as_it_was(home, tmp_path):
    with turnlog.open(tmp_path / "s.db") as store:
        plant(store, "dinner-v4", 4, [note("another")])
    before = files(home)
    done = run("connect", tmp_path / "s.db", "--home", home, status=1)
    assert "diverged" in done.stdout and "not connected" in done.stderr
    assert files(home) == before | {home / "turnlog/record.json": (home / "turnlog/record.json").read_bytes()}

    assert deepseek.connect(tmp_path / "s.db", force=True).changed
    switch = deepseek.disconnect()
    assert (switch.ok, statuses(switch.report)["dinner-v4"]) == (False, "diverged")
    assert (home / "cordis.patch.yml").read_text() != MINE
    assert deepseek.disconnect(force=True).ok and (home / "cordis.patch.yml").read_text() == MINE


@pytest.mark.parametrize("where", ["home/cordis.patch.yml/s.db", "home/sessions/s.db", "memory://", "nonsense://x"])
def test_a_store_that_the_harness_could_not_use_changes_nothing(home, tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    before = files(home)
    with pytest.raises((turnlog.ConfigError, turnlog.BackendError)):
        deepseek.connect(where)
    assert files(home) == before


@pytest.mark.parametrize("content", [b"id: a\n", "- id: a\n".encode("utf-16"), b"- insert: [{id: turnlog, name: x}]\n"])
def test_a_patch_file_that_cannot_be_edited_is_named_before_anything_is_copied(home, tmp_path, content):
    (home / "cordis.patch.yml").write_bytes(content)
    with pytest.raises(turnlog.ConfigError, match=r"cordis\.patch\.yml"):
        deepseek.connect(tmp_path / "s.db")
    assert not (tmp_path / "s.db").exists()


def test_a_home_that_a_harness_is_writing_to_is_refused(home, tmp_path):
    with (
        turnlog.open(home / "sessions") as sessions,
        sessions.resume("dinner-v4"),
        pytest.raises(turnlog.SessionLockedError, match="Stop the harness first"),
    ):
        deepseek.connect(tmp_path / "s.db")


def test_another_store_needs_a_disconnect_first(home, connected, tmp_path):
    with pytest.raises(turnlog.ConfigError, match=r"connected to .*sessions\.db.*disconnect"):
        deepseek.connect(tmp_path / "other.db")


def test_a_store_that_has_gone_is_left_only_by_force(home, connected, tmp_path):
    (tmp_path / "sessions.db").unlink()
    with pytest.raises(turnlog.ConfigError, match=r"has gone.*--force"):
        deepseek.disconnect()
    assert "no sessions were copied back" in deepseek.disconnect(force=True).notes[0]
    assert (home / "cordis.patch.yml").read_text() == MINE


def test_a_home_can_be_connected_to_its_own_folder(home):
    before = files(home)
    assert deepseek.connect(home / "sessions").ok
    with turnlog.open(home) as store:
        assert store.is_sessions_folder and len(store.list()) == 7
    assert deepseek.disconnect().ok
    (home / "turnlog/record.json").unlink()
    assert files(home) == before


def test_an_old_session_that_was_continued_comes_back_with_its_original(home, connected):
    with connected.resume("hello-v0") as writer:
        writer.extend([note("later")])
    assert statuses(deepseek.disconnect().report)["hello-v0"] == "updated"
    with turnlog.open(home / "sessions") as sessions:
        assert snapshot(sessions) == snapshot(connected)


def test_a_linked_patch_file_stays_a_link_with_its_mode(home, tmp_path):
    real = (home / "cordis.patch.yml").rename(tmp_path / "dotfile")
    real.chmod(0o644)
    (home / "cordis.patch.yml").symlink_to(real)
    deepseek.connect(tmp_path / "s.db")
    assert "turnlog" in real.read_text() and stat.S_IMODE(real.stat().st_mode) == 0o644


@pytest.mark.server
def test_a_password_is_kept_out_of_the_patch_file_and_from_other_users(home, postgres_url):
    switch = deepseek.connect(postgres_url)
    assert "test-password" not in repr(switch) and "only you can read" in switch.notes[0]
    assert [path.name for path, content in files(home).items() if b"test-password" in content] == ["turnlog.json"]
    assert stat.S_IMODE((home / "turnlog.json").stat().st_mode) == 0o600


@pytest.mark.server
def test_a_password_from_the_environment_is_written_nowhere(home, postgres_url, tmp_path, monkeypatch):
    (tmp_path / "turnlog.toml").write_text(f'[stores]\nshared = "{postgres_url.replace("test-password", "${DB}")}"\n')
    monkeypatch.setenv("DB", "test-password")
    monkeypatch.chdir(tmp_path)
    assert deepseek.connect("@shared").notes == ()
    assert not any(b"test-password" in content for content in files(home).values())
    (tmp_path / "turnlog.toml").unlink()
    assert deepseek.disconnect().report.totals == {"unchanged": 7}


def test_a_home_that_an_earlier_version_connected_still_opens_and_disconnects(tmp_path, monkeypatch):
    home = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "earlier")
    monkeypatch.chdir(tmp_path)  # The sample names its store by a relative path.
    with turnlog.open("sessions.db") as store:
        store.create("s").close()
    assert Home(home).read_connection().location == json.loads((home / "turnlog.json").read_text())["location"]
    assert deepseek.disconnect(home).report.totals == {"copied": 1}
    assert (home / "cordis.patch.yml").read_text() == "# Mine.\n[]\n"
