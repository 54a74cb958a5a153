"""A connected home has one live store, and what is destroyed there leaves the home too. No harness runs here."""

import asyncio
import json
import multiprocessing
import os
import shutil
import sys
import uuid
from datetime import timedelta
from pathlib import Path

import pytest

import turnlog
import turnlog.aio
from tests.cli.running import run
from tests.support.attachments import add_turn, has, png, put_unheld
from tests.support.logs import files, go_on, ids, plant, plant_subagent, statuses, turn
from tests.support.postgres import run_sql
from turnlog.adapters import deepseek
from turnlog.adapters.deepseek import patch
from turnlog.adapters.deepseek.pipe import Call
from turnlog.adapters.deepseek.server import Server
from turnlog.adapters.deepseek.visibility import Visibility
from turnlog.conversation.mappings import registered_types
from turnlog.home import Home

KEY = "sk-LIVE"
SAMPLES = Path(__file__).parent


@pytest.fixture
def home(home):
    """It has two plain logs. One has a key and an image, and the harness has cached both."""
    with turnlog.open(f"jsonl://{home}/sessions") as folder:
        plant(folder, "other", 4, turn(1), cwd="/work")
        add_turn(folder, "s", 1, png(1))
        with folder.resume("s") as writer:
            writer.extend(turn(2, says=KEY))
    cache(home, "s")
    return home


def cache(home, session_id):
    projection, resized = (
        f"storages/session_projcache/sessions/{session_id}.json",
        "cache/attachments/request-images/a/b",
    )
    for name, content in ((projection, KEY.encode()), (resized, png(1))):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(content)


def holders(home, content=b"sk-LIVE"):
    return sorted({path.relative_to(home).parts[0] for path, stored in files(home).items() if content in stored})


def listed(location):
    with turnlog.open(location) as store:
        return ids(store)


def open_in_harness(home, store, session_id):
    """What the plugin's process does when the harness reads a session."""
    files = Home(home)
    with turnlog.open(files.folder_settings(files.backup)) as attachments:
        call = Call(1, {"op": "read", "session_id": session_id}, b"", lambda frame: None)
        Server(store, attachments, Visibility(store, files)).answer(call)


def test_every_path_to_the_home_or_its_folder_means_the_store(home, connected, tmp_path):
    (tmp_path / "link").symlink_to(home / "sessions")
    (tmp_path / "home link").symlink_to(home)
    paths = [home, f"{home}/sessions/", tmp_path / "link", tmp_path / "home link/sessions", {"url": str(home)}]
    for path in [*paths, *(f"{scheme}://{home}/sessions" for scheme in ("file", "jsonl", "zstd"))]:
        with turnlog.open(path) as store:
            assert store.location == connected.location
    with turnlog.open(home / "sessions") as store:
        store.create("new").close()
    assert ids(connected) == ["new", "other", "s"] and not (home / "sessions").exists()
    with turnlog.open(home / "sessions.set-aside") as backup:
        assert ids(backup) == ["other", "s"] and has(backup, png(1)) == [True]


def test_connecting_again_uploads_nothing(home, connected, monkeypatch):
    monkeypatch.setenv("DSH_HOME", "/another/machine")
    connected.delete("s")
    switch = deepseek.connect(connected.location, home)
    assert ids(connected) == ["other"] and "lacks 1 of the sessions that are set aside" in switch.notes[0]


@pytest.mark.slow
def test_what_a_killed_connect_had_uploaded_stays_deleted(home, tmp_path):
    def connect_until_one_has_arrived():
        deepseek.connect(location, home, progress=lambda outcome, total: os._exit(9))

    location = f"zstd://{tmp_path}/shared"
    process = multiprocessing.get_context("fork").Process(target=connect_until_one_has_arrived)
    process.start()
    process.join()
    with turnlog.open(location) as store:
        assert process.exitcode == 9 and ids(store) == ["other"]
        store.delete("other")
        deepseek.connect(location, home)
        assert ids(store) == ["s"]


def delete_with_asyncio(store, home):
    async def main():
        async with turnlog.aio.open(store.location) as opened:
            await opened.delete("s")

    asyncio.run(main())


def delete_through_a_scope(store, home):
    store.label("s", {"user": "7"})
    assert turnlog.delete(store.scoped({"user": "7"}), ["s", "other"]).totals == {"deleted": 1, "failed": 1}


WAYS = {
    "method": lambda store, home: store.delete("s"),
    "job": lambda store, home: turnlog.delete(store, iter(["s"])),
    "asyncio": delete_with_asyncio,
    "scope": delete_through_a_scope,
    "command": lambda store, home: run("rm", home, "s", answer=b"y\n", DSH_HOME="/not/this/one"),
}


@pytest.mark.parametrize("delete", WAYS.values(), ids=WAYS)
def test_deleting_reaches_the_backup_and_the_caches(home, connected, delete):
    open_in_harness(home, connected, "s")
    assert holders(home) == ["sessions.set-aside", "storages"] and holders(home, png(1)) == ["attachments", "cache"]
    assert turnlog.delete(connected, ["s"], dry_run=True).totals == {"deleted": 1} and len(holders(home)) == 2
    delete(connected, home)
    assert holders(home) == holders(home, png(1)) == []
    assert ids(connected) == listed(home / "sessions.set-aside") == ["other"]


def test_deleting_from_another_store_leaves_the_home_alone(home, connected, tmp_path):
    before = files(home)
    with turnlog.open(tmp_path / "mirror.db") as mirror:
        turnlog.copy(connected, mirror)
        turnlog.redact(mirror, [KEY])
        turnlog.delete(mirror, ["s"])
        mirror.delete("other")
    assert files(home) == before


def test_an_image_stays_while_a_session_of_the_store_or_an_unsent_prompt_needs_it(home, connected):
    add_turn(connected, "later", 1, png(1))
    open_in_harness(home, connected, "later")
    for hold in (home / "attachments/turnlog/holds").glob("*/*"):
        os.utime(hold, (0, 0))
    with turnlog.open(home / "sessions.set-aside") as backup:
        put_unheld(backup, png(2))
        turnlog.delete(connected, ["s"])
        assert has(backup, png(1), png(2)) == [True, True]
        turnlog.delete(connected, ["later"])
        assert has(backup, png(1), png(2)) == [False, True]


def test_redacting_reaches_the_backup_the_caches_and_a_cached_file(home, connected):
    add_turn(connected, "later", 1, f"key = {KEY}\n".encode(), png(2))
    open_in_harness(home, connected, "later")
    assert holders(home) == ["attachments", "sessions.set-aside", "storages"]
    plan = turnlog.redact(connected, [KEY], dry_run=True)
    assert list(plan["s"].places) == ["the log", str(home / "sessions.set-aside")] and len(holders(home)) == 3
    assert turnlog.redact(connected, [KEY]).totals == {"redacted": 2, "unchanged": 1}
    assert holders(home) == [] and holders(home, png(2)) == ["attachments"]


def test_rewriting_events_reaches_the_backup_and_the_caches(home, connected):
    assert turnlog.rewrite_events(connected, "s", lambda event: json.loads(json.dumps(event.data).replace(KEY, "x")))
    assert holders(home) == []


@pytest.mark.parametrize("is_named", [False, True])
def test_freeing_a_backup_reaches_the_one_that_was_set_aside(home, tmp_path, is_named):
    with turnlog.open(home) as folder:
        folder.move("s", "/first")
        folder.move("s", "/second")
    deepseek.connect(str(tmp_path / "store.db"), home)
    with turnlog.open(home) as store, turnlog.open(home / "sessions.set-aside") as backup:
        names = [store.backups("s")[0].name] * is_named
        assert turnlog.free_backups(store, ["s"], names=names, dry_run=True).ok and len(backup.backups("s")) == 2
        assert turnlog.free_backups(store, ["s"], names=names).totals == {"freed": 1}
        assert len(backup.backups("s")) == len(store.backups("s")) == is_named


@pytest.mark.parametrize("how", ["by id", "by age", "redact"])
def test_what_another_machine_has_destroyed_can_be_destroyed_here_too(home, connected, monkeypatch, how):
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DSH_HOME", "/another/machine")
        connected.delete("s")
    assert holders(home) == ["sessions.set-aside", "storages"]
    if how == "redact":
        report = turnlog.redact(connected, [KEY])
    elif how == "by id":
        report = turnlog.delete(connected, ["s"])
    else:
        assert not turnlog.delete(connected, None, where=turnlog.Filter(project="/another"))
        report = turnlog.delete(connected, None, where=turnlog.Filter(older_than=timedelta(0)))
    assert report.ok and report["s"].notes == (f"in {home}/sessions.set-aside",) and holders(home) == []


def test_a_copy_that_cannot_be_destroyed_fails_the_job(home, connected):
    with turnlog.open(home / "sessions.set-aside") as backup, backup.resume("s"):
        for report in (turnlog.redact(connected, [KEY]), turnlog.delete(connected, ["s"])):
            assert report["s"].status == "incomplete" and "sessions.set-aside" in report["s"].reason
    assert turnlog.delete(connected, ["s"]).ok and holders(home) == []


def test_disconnecting_keeps_apart_what_was_deleted_elsewhere(home, connected, monkeypatch):
    add_turn(connected, "later", 1, png(2))
    open_in_harness(home, connected, "later")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DSH_HOME", "/another/machine")
        turnlog.delete(connected, ["s", "later"])
    assert deepseek.disconnect().notes[0].endswith("sessions.deleted: s")
    assert listed(home) == ["other"] and not (home / "sessions.set-aside").exists()
    assert holders(home, png(1)) == ["sessions.deleted"] and holders(home, png(2)) == []
    with turnlog.open(home) as folder:
        assert turnlog.delete(folder, ["s"]).ok
    assert holders(home, png(1)) == []


def test_a_session_that_was_deleted_during_offline_work_is_not_uploaded_again(home, connected):
    deepseek.disconnect()
    connected.delete("s")
    with turnlog.open(home) as folder:
        go_on(folder, "s")
        plant_subagent(folder, "helper", "s")
        folder.delete("other")
        folder.create("new").close()
    switch = deepseek.connect(connected.location)
    assert statuses(switch.report) == {"s": "excluded", "helper": "excluded", "new": "copied"}
    assert ids(connected) == ["new", "other"] and listed(switch.set_aside) == ["helper", "new", "s"]
    assert "the folder has lost: other" in switch.notes[0]


def test_a_store_that_is_made_anew_gets_everything(home, tmp_path):
    deepseek.connect(tmp_path / "s.db")
    deepseek.disconnect()
    (tmp_path / "s.db").unlink()
    assert deepseek.connect(tmp_path / "s.db").report.totals == {"copied": 2}


def test_disconnecting_by_force_gives_back_what_was_set_aside(home, tmp_path):
    before = files(home / "sessions")
    deepseek.connect(tmp_path / "s.db")
    (tmp_path / "s.db").rename(tmp_path / "away.db")
    assert "only what was set aside" in deepseek.disconnect(force=True).notes[0]
    assert files(home / "sessions") == before and holders(home, png(1)) == ["attachments", "cache"]


def test_keep_both_gets_through_in_one_step_and_back_again(home, connected):
    deepseek.disconnect()
    with turnlog.open(home) as folder, folder.resume("s") as here, connected.resume("s") as there:
        here.extend(turn(3, says="on the train"))
        there.extend(turn(3, says="at the desk"))
    assert "--keep-both" in run("connect", connected.location, "--home", home, status=1).stderr
    assert "1 forked" in run("connect", connected.location, "--home", home, "--keep-both").stdout
    [fork] = set(ids(connected)) - {"s", "other"}
    assert "on the train" in json.dumps(connected.messages(fork))
    connected.delete(fork)
    assert holders(home, b"on the train") == []
    assert deepseek.disconnect().ok and holders(home, b"at the desk") == ["sessions"]


def test_adapters_sessions_stay_out_of_the_harnesss_folder(home, connected):
    connected.create("adapter").close()
    connected.append("adapter", [{"type": min(registered_types()), "data": {}}], at=0)
    assert deepseek.disconnect().ok and listed(home) == ["other", "s"]


def test_rows_that_were_removed_by_hand_hide_no_session(home, connected):
    (home / "cordis.patch.yml").unlink()
    with turnlog.open(f"jsonl://{home}/sessions") as folder:
        folder.create("new").close()
    assert deepseek.connect(connected.location).ok
    assert ids(connected) == listed(home / "sessions.set-aside") == ["new", "other", "s"]
    (home / "cordis.patch.yml").unlink()
    assert deepseek.disconnect().ok and listed(home) == ["new", "other", "s"]


def configure(file, config, row="session-persistence-jsonl"):
    file.parent.mkdir(parents=True, exist_ok=True)
    (file.parent / "cordis.yml").touch()
    file.write_text(f"- id: {row}\n  config:\n" + "".join(f"    {line}\n" for line in config))


@pytest.mark.parametrize("place", ["cordis.patch.yml", "profiles/web/cordis.patch.yml", "a link"])
def test_the_homes_own_root_is_copied_set_aside_and_given_back(home, tmp_path, place):
    root = (home / "sessions").rename(tmp_path / "big disk")
    if place == "a link":
        (home / "sessions").symlink_to(root)
    else:
        configure(home / place, [f"root: '{root}'"])
    switch = deepseek.connect(tmp_path / "s.db")
    assert switch.report.totals == {"copied": 2} and switch.set_aside == tmp_path / "big disk.set-aside"
    with turnlog.open(root) as store:
        assert store.location == switch.location and has(store, png(1)) == [True]
        add_turn(store, "later", 1, png(2))
        store.delete("s")
    assert listed(switch.set_aside) == ["other"]
    assert deepseek.disconnect().location == str(root)
    assert listed(root) == ["later", "other"] and holders(home, png(2)) == ["attachments"]


@pytest.mark.parametrize(("compression", "suffix"), [("none", ".jsonl"), ("zstd", ".zstd")])
def test_disconnecting_heeds_settings_that_were_made_while_connected(home, connected, compression, suffix):
    connected.create("later").close()
    ours = (home / "cordis.patch.yml").read_text()
    configure(home / "cordis.patch.yml", ["root: !!js dshHomePath('a', \"b\")", f"compression: {compression}"])
    (home / "cordis.patch.yml").write_text((home / "cordis.patch.yml").read_text() + ours)
    assert deepseek.disconnect().ok and not (home / "sessions.set-aside").exists()
    assert [log.suffix for log in (home / "a/b").glob("*/*/session.v4.*")] == [suffix] * 3
    assert "attachments" in holders(home, png(1))


@pytest.mark.parametrize("root", ["!!js process.env.ROOT", "relative", "[unclosed"])
def test_a_root_that_only_the_harness_can_tell_is_refused(home, tmp_path, root):
    configure(home / "cordis.patch.yml", [f"root: {root}"])
    with pytest.raises(turnlog.ConfigError, match=r"cordis\.patch\.yml"):
        deepseek.connect(tmp_path / "s.db")
    if root != "[unclosed":
        assert "is taken for the sessions folder" in deepseek.connect(tmp_path / "s.db", force=True).notes[0]
        assert deepseek.disconnect(force=True).ok and listed(home) == ["other", "s"]


def test_a_damaged_home_gets_in_the_way_of_no_other_store(home, connected, tmp_path):
    for name in ("turnlog.json", "turnlog/record.json"):
        (home / name).write_text("{")
    with turnlog.open(tmp_path / "folder") as store:
        store.create("s").close()
        assert store.delete("s") == ["s"]
    with pytest.raises(turnlog.ConfigError, match="cannot be read"):
        turnlog.open(home / "sessions")


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_home_may_not_choose_the_store(home, connected):
    os.chown(home / "turnlog.json", 12345, -1)
    with pytest.raises(turnlog.ConfigError, match="belongs to another user"):
        turnlog.open(home / "sessions")


@pytest.fixture
def earlier(home, tmp_path, monkeypatch):
    """The store of a home as version 0.2.0 connected it, which has since lost one session and gained one."""
    monkeypatch.chdir(tmp_path)  # The sample names its store by a relative path.
    with turnlog.open("sessions.db") as store:
        with turnlog.open(home) as folder:
            turnlog.copy(folder, store, ["other"])
            add_turn(store, "later", 1, png(2))
            put_unheld(folder, png(2))
        shutil.copytree(SAMPLES / "stored", home, dirs_exist_ok=True)
        saved = (home / "turnlog.json").read_text()
        (home / "turnlog.json").write_text(saved.replace("sqlite:///sessions.db", store.location))
        yield store


def test_a_home_that_an_earlier_version_connected_is_brought_over(home, earlier):
    assert listed(home / "sessions") == ["later", "other"]
    switch = deepseek.connect("sessions.db")
    assert switch.changed and ids(earlier) == ["later", "other"] and listed(switch.set_aside) == ["other", "s"]
    earlier.delete("later")
    assert holders(home, png(2)) == []
    assert deepseek.disconnect().ok and listed(home) == ["other"]


def test_such_a_home_is_reached_and_uploads_nothing_stale_even_if_it_is_never_brought_over(home, earlier, tmp_path):
    earlier.delete("other")
    earlier.close()
    (tmp_path / "sessions.db").rename(tmp_path / "away.db")
    assert deepseek.disconnect(force=True).ok and listed(home) == ["s"]
    (tmp_path / "away.db").rename(tmp_path / "sessions.db")
    assert statuses(deepseek.connect("sessions.db").report) == {"s": "excluded"}


def test_the_stored_sample_of_a_connected_home_opens_and_disconnects(tmp_path, monkeypatch):
    home = shutil.copytree(SAMPLES / "stored-0.3.0", tmp_path / "sample")
    with turnlog.open({"url": str(home / "sessions.set-aside"), "options": {"home": str(home)}}) as backup:
        assert ids(backup) == ["deleted", "kept", "never-copied"]
    monkeypatch.chdir(tmp_path)  # The sample names its store by a relative path.
    with turnlog.open(home / "sessions") as store:
        store.create("kept", created_at=1000).close()
        assert store.location == f"sqlite:///{tmp_path}/sessions.db"
    for file in (home / "turnlog.json", home / "turnlog/record.json"):
        file.write_text(file.read_text().replace('"/sessions.db"', json.dumps(str(tmp_path / "sessions.db"))))
    assert deepseek.status(home).set_aside.sessions == 3
    assert deepseek.disconnect(home).ok and (home / "cordis.patch.yml").read_text() == "# Mine.\n"
    assert listed(home) == ["kept", "never-copied"] and listed(home / "sessions.deleted") == ["deleted"]


@pytest.mark.server
def test_a_store_of_another_role_needs_shared_and_a_schema_of_ones_own_does_not(home, postgres_url, tmp_path):
    role = f"bob_{uuid.uuid4().hex[:8]}"
    as_bob = f"postgresql://{role}:test-password@{postgres_url.partition('@')[2]}"
    assert not any("everyone" in note for note in deepseek.connect(postgres_url).notes)
    run_sql(postgres_url, f"CREATE ROLE {role} LOGIN PASSWORD 'test-password'")
    run_sql(postgres_url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    warning = "everyone who uses it can read and delete every session"
    said = run("connect", as_bob, "--home", tmp_path / "bob", status=2).stderr
    assert warning in said and "--shared" in said and not (tmp_path / "bob").exists()
    assert warning in run("connect", as_bob, "--home", tmp_path / "bob", "--shared").stdout

    run_sql(postgres_url, f"CREATE SCHEMA AUTHORIZATION {role}")
    assert deepseek.connect(f"{as_bob}?options=-csearch_path%3D{role}", tmp_path / "private").ok
    assert listed(tmp_path / "private") == []


@pytest.mark.slow
def test_status_says_what_is_where_and_what_is_missing(home, tmp_path):
    assert run("status", "--home", home).stdout.split() == [
        *("home", str(home), "not", "connected"),
        *("folder", str(home / "sessions"), "2", "sessions"),
    ]
    deepseek.connect(tmp_path / "s.db")
    before = files(home)
    assert [line.strip() for line in run("status", "--home", home).stdout.splitlines()] == [
        *(f"home       {home}", "connected"),
        *(f"store      sqlite:///{tmp_path}/s.db", "it answers, and has 2 sessions"),
        *(f"plugin     {patch.PLUGIN}", "ok"),
        *(f"python     {sys.executable}", "ok"),
        *(f"set aside  {home}/sessions.set-aside", "2 sessions"),
    ]
    assert files(home) == before

    file = home / "cordis.patch.yml"
    file.write_text(
        file.read_text().replace(sys.executable, "/moved/python").replace(str(patch.PLUGIN), "/moved/p.mjs")
    )
    said = run("status", "--home", home, status=1).stdout
    assert said.count("problem: it is missing") == 2 and "run `turnlog connect` again" in said
    assert deepseek.connect(home).changed and deepseek.status().ok


@pytest.mark.slow
@pytest.mark.server
def test_status_shows_no_password_and_fits_a_terminal_when_the_store_refuses(home, postgres_url):
    deepseek.connect(postgres_url)
    saved = (home / "turnlog.json").read_text()
    (home / "turnlog.json").write_text(saved.replace("test-password", "test-password-that-is-wrong"))
    said = run("status", "--home", home, status=1).stdout
    assert "problem:" in said and "disconnect --force" in said
    assert all(len(line) <= 80 for line in said.splitlines() if line.startswith((" ", "To")))
    assert "test-password" not in said + run("status", "--home", home, "--json", status=1).stdout
