"""A user's days with the web server and the commands. Each start is costly, so each test walks a whole story."""

import json
import shutil
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

import turnlog
from tests.cli.running import objects, run
from tests.support.attachments import png
from tests.support.connected import FailedStart, is_locked, wait_until, web_server
from tests.support.harness import needs_harness
from tests.support.home import holders, images_in, picture
from tests.support.postgres import run_sql
from tests.support.scripted_model import ScriptedModel
from turnlog.adapters import deepseek
from turnlog.adapters.deepseek import patch

pytestmark = [needs_harness, pytest.mark.slow]


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@contextmanager
def serving(home, model):
    """The plugin's process may outlast the web server by a moment, in which the commands would refuse."""
    with web_server(home, model) as browser:
        yield browser
    wait_until(lambda: not deepseek.status(home).is_running)


def failed_start(home, model):
    with pytest.raises(FailedStart) as failure, web_server(home, model):
        pass
    return str(failure.value)


def go_on(browser, model, session):
    """Run one more turn, and return what the model was sent for it."""
    browser.say(session, prompt := str(uuid.uuid4()))
    sent = json.dumps(model.requests[-1]["messages"])
    assert prompt in sent
    return sent


def wait_for_idle(location):
    with turnlog.open(location) as store:
        wait_until(lambda: not any(is_locked(store, info.id) for info in store.list()))


def status(home, exits=0):
    return json.loads(run("status", "--home", home, "--json", status=exits).stdout)


def test_a_used_home_has_one_live_store_and_gets_its_own_root_back(home, model, tmp_path):
    root, location = home / "logs", tmp_path / "sessions.db"
    home.mkdir()
    settings = {"id": "session-persistence-jsonl", "config": {"root": str(root), "compression": "none"}}
    (home / "cordis.patch.yml").write_text(f"- {json.dumps(settings)}\n")
    with serving(home, model) as browser:
        leaked = browser.begin(tmp_path, "My key is sk-DELETED.", picture(1))
        stale = browser.begin(tmp_path, "Deleted elsewhere.")
        kept = browser.begin(tmp_path, "Use sk-REDACTED.", picture(2))
        assert "Stop the harness first" in run("connect", location, "--home", home, status=1).stderr
    assert status(home)["store"] == {"location": str(root), "problem": None, "sessions": 3}
    assert f"set aside in {root}.set-aside" in run("connect", location, "--home", home).stdout
    assert holders(home, b"sk-DELETED") and holders(home, png(1))

    with serving(home, model) as browser:
        titles = ["Use sk-REDACTED.", "Deleted elsewhere.", "My key is sk-DELETED."]
        wait_until(lambda: list(browser.titles().values()) == titles)
        browser.say(kept, "A zebra, while connected.")
        new = browser.begin(tmp_path, "Another zebra.", picture(3))
        wait_for_idle(home)
        for path in (root, home / "sessions"):
            found = run("grep", "zebra", path, DSH_HOME=str(home)).stdout
            assert kept in found and new in found

        run("rm", root, leaked, "--yes")
        run("rm", location, stale, "--yes")  # As from another machine, it does not reach this home.
        assert "lacks 1 of the sessions that are set aside" in run("connect", location, "--home", home).stdout
        for path, is_left in ((location, True), (root, False)):
            run("redact", path, "--texts", "-", "--yes", answer=b"sk-REDACTED\n")
            assert bool(holders(Path(f"{root}.set-aside"), b"sk-REDACTED")) == is_left
        assert browser.sessions().keys() == {kept, new}
        found = status(home)
        assert found["is_running"] and found["store"]["sessions"] == found["set_aside"]["sessions"] == 2
    assert not any(holders(home, each) for each in (b"sk-DELETED", b"sk-REDACTED", png(1))) and not root.exists()

    assert f"sessions.deleted: {stale}" in run("disconnect", "--home", home).stdout
    location.unlink()
    assert [log.suffix for log in root.glob("*/*/session.v4.*")] == [".jsonl"] * 2
    with serving(home, model) as browser:
        assert browser.sessions().keys() == {kept, new}
        assert "A zebra, while connected." in go_on(browser, model, kept)
        assert images_in(model.requests[-1]) == [png(2)]
        assert "Another zebra." in go_on(browser, model, new) and images_in(model.requests[-1]) == [png(3)]


def test_work_without_the_store_comes_back_as_a_fork(home, model, tmp_path):
    location = tmp_path / "server/sessions.db"
    with serving(home, model) as browser:
        both = browser.begin(tmp_path, "Before.", picture(1))
        deleted = browser.begin(tmp_path, "Deleted meanwhile.")
    run("connect", location, "--home", home)
    with serving(home, model) as browser:
        browser.say(both, "At the desk.")
        browser.call("session/rename", request={"sessionId": both, "title": "Desk"})
        only_stored = browser.begin(tmp_path, "Only in the store.")
    run("rm", location, deleted, "--yes")

    away = location.parent.rename(tmp_path / "away")
    assert "the store has gone" in failed_start(home, model)
    assert "`turnlog disconnect --force`" in run("status", "--home", home, status=1).stdout
    assert "only what was set aside" in run("disconnect", "--home", home, "--force").stdout
    with serving(home, model) as browser:
        assert browser.sessions().keys() == {both, deleted}
        browser.say(both, "On the train.")
        assert images_in(model.requests[-1]) == [png(1)]
        offline = browser.begin(tmp_path, "Begun on the train.", picture(2))

    away.rename(location.parent)
    assert "--keep-both" in run("connect", location, "--home", home, status=1).stderr
    assert "1 forked" in run("connect", location, "--home", home, "--keep-both").stdout
    [fork] = objects("ls", home).keys() - {both, only_stored, offline}
    with serving(home, model) as browser:
        wait_until(lambda: browser.titles()[both] == "Desk")
        assert browser.sessions().keys() == {both, fork, only_stored, offline}
        for session, said, unsaid in ((both, "At the desk.", "On the train."), (fork, "On the train.", "At the desk.")):
            sent = go_on(browser, model, session)
            assert said in sent and unsaid not in sent and images_in(model.requests[-1]) == [png(1)]
        assert "Begun on the train." in go_on(browser, model, offline) and images_in(model.requests[-1]) == [png(2)]
    run("verify", home)


def test_an_earlier_versions_home_is_brought_over_and_a_moved_environment_is_mended(home, model, tmp_path):
    location, file = tmp_path / "sessions.db", home / "cordis.patch.yml"
    with serving(home, model) as browser:
        kept, deleted = (browser.begin(tmp_path, text) for text in ("Kept.", "Deleted."))
    # Version 0.2.0 copied the folder, left it in place, and wrote these files.
    run("copy", home / "sessions", location)
    shutil.copytree(Path(__file__).with_name("stored"), home, dirs_exist_ok=True)
    saved = (home / "turnlog.json").read_text()
    (home / "turnlog.json").write_text(saved.replace("sqlite:///sessions.db", f"sqlite:///{location}"))
    rows = file.read_text().replace("/venv/turnlog/adapters/deepseek/plugin.mjs", str(patch.PLUGIN))
    file.write_text(rows.replace("/venv/bin/python", sys.executable))
    with serving(home, model) as browser:
        browser.say(kept, "Before the upgrade.", picture(1))
        assert "Stop the harness first" in run("connect", location, "--home", home, status=1).stderr
    run("rm", location, deleted, "--yes")
    assert "lacks 1 of the sessions that are set aside" in run("connect", location, "--home", home).stdout
    assert not (home / "sessions").exists() and status(home)["set_aside"]["sessions"] == 2

    _, plugin, python = patch.paths_in(rows := file.read_text())
    file.write_text(rows.replace(plugin, str(tmp_path / "moved.mjs")).replace(python, str(tmp_path / "moved")))
    assert "Run `turnlog connect`" in failed_start(home, model)
    found = status(home, exits=1)
    assert found["plugin"]["problem"] == found["python"]["problem"] == "it is missing"
    run("connect", location, "--home", home)
    with serving(home, model) as browser:
        assert browser.sessions().keys() == {kept}
        assert "Before the upgrade." in go_on(browser, model, kept) and images_in(model.requests[-1]) == [png(1)]


def new_role(url):
    """Its name, and the URL with which it logs in."""
    role = f"person_{uuid.uuid4().hex[:8]}"
    run_sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'test-password'")
    return role, f"postgresql://{role}:test-password@{url.partition('@')[2]}"


@pytest.mark.server
def test_people_share_sessions_only_if_they_ask_to(model, postgres_url, tmp_path):
    ann, bob, cat = (tmp_path / name for name in ("ann", "bob", "cat"))
    role, as_cat = new_role(postgres_url)
    run_sql(postgres_url, f"CREATE SCHEMA AUTHORIZATION {role}")  # The docs' recipe for a team.
    run("connect", as_cat, "--home", cat)
    run("connect", postgres_url, "--home", ann)
    role, as_bob = new_role(postgres_url)
    run_sql(postgres_url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")

    with serving(ann, model) as anns:
        hers = anns.begin(tmp_path, "From Ann.", picture(1))
        assert "--shared" in run("connect", as_bob, "--home", bob, status=2).stderr
        assert "can read and delete every session" in run("connect", as_bob, "--home", bob, "--shared").stdout
        with serving(bob, model) as bobs:
            assert "From Ann." in go_on(bobs, model, hers) and images_in(model.requests[-1]) == [png(1)]
            his = bobs.begin(tmp_path, "From Bob.", picture(2))
        assert "From Bob." in go_on(anns, model, his) and images_in(model.requests[-1]) == [png(2)]
        with serving(cat, model) as cats:
            private = cats.begin(tmp_path, "For Cat alone.")
            assert cats.sessions().keys() == {private} and anns.sessions().keys() == {hers, his}
