import os
import re

import pytest

import turnlog
from tests.cli.running import ALL, EXAMPLES, OLD, objects, run, started, statuses, user_message, write_log
from tests.support.logs import go_on


def ids_in(location):
    with turnlog.open(location) as store:
        return [info.id for info in store.list()]


@pytest.mark.slow
def test_copy_rehearses_copies_and_then_has_nothing_to_do(store, location):
    assert run("copy", EXAMPLES, location, "--dry-run").stdout.endswith("7 sessions: 7 would be copied\n")
    assert not store.exists()
    assert statuses("copy", EXAMPLES, location, "--upgrade", "--jobs", "2") == dict.fromkeys(ALL, "copied")
    assert {info.stored_version for info in store.list()} == {4}
    again = run("copy", EXAMPLES, location, "--upgrade")
    assert (again.stdout, again.stderr) == ("7 sessions: 7 unchanged\n", "")


@pytest.mark.slow
def test_copy_can_leave_backups_out(folder, tmp_path):
    run("upgrade", folder, "--jobs", "2")
    assert [key for key, each in objects("backups", folder).items() if each["backups"]] == OLD
    run("copy", folder, tmp_path / "lean", "--no-backups")
    assert run("backups", tmp_path / "lean").stdout == "no backups\n"


@pytest.mark.slow
def test_upgrade_and_roll_back(filled, location):
    assert objects("upgrade", location, "units-v1", "--dry-run")["units-v1"]["dry_run"]
    assert filled.stat("units-v1").stored_version == 1
    assert run("upgrade", location).stdout.endswith("7 sessions: 5 upgraded, 2 current\n")
    name = run("backups", location, "units-v1").stdout.split()[-1]
    go_on(filled, "units-v1")
    assert "force" in run("rollback", location, "units-v1", status=1).stderr
    assert name in run("rollback", location, "units-v1", "--to", name, "--force").stdout
    assert filled.stat("units-v1").stored_version == 1


@pytest.mark.slow
def test_fork_prints_the_new_id(filled, location):
    child = run("fork", location, "hello-v0").stdout.removesuffix("\n")
    assert filled.read(child).header.parent_session == "hello-v0"
    assert objects("fork", location, "hello-v0", "--at", "3", "--id", "b")["b"]["seed_length"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--at", "9999"], ["--at", "-1"], ["--id", "dinner-v4"], ["--id", ""]])
def test_a_fork_that_cannot_be_made_changes_nothing(folder, options):
    assert len(run("fork", folder, "hello-v0", *options, status=1).stderr.splitlines()) == 1
    assert ids_in(folder) == ALL


@pytest.mark.slow
def test_mv_and_rm_take_subagents_but_not_forks(filled, location):
    assert statuses("mv", location, "review-v3", "--cwd", "C:\\new") == {"helper-v3": "moved", "review-v3": "moved"}
    assert filled.stat("helper-v3").header.cwd == "C:\\new"
    done = run("rm", location, "review-v3", "dinner-v4", answer=b"y\n")
    assert "would be deleted  helper-v3" in done.stderr and "Delete 3 sessions" in done.stderr
    assert ids_in(location) == ["dinner-fork", "hello-v0", "translate-v2", "units-v1"]


@pytest.mark.slow
def test_mv_takes_a_project(folder):
    arguments = "mv", folder, "--project", "/home/user/recipes/", "--cwd", "/new"
    assert run(*arguments, "--dry-run").stdout.endswith("7 would be moved\n")
    assert run(*arguments).stdout.endswith("7 moved\n")
    assert {each["header"]["cwd"] for each in objects("ls", folder).values()} == {"/new"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "answer", "status"),
    [
        (["hello-v0"], b"", 1),
        (["hello-v0"], b"\n", 1),
        (["hello-v0"], b"\xffyes\n", 1),
        (["hello-v0", "--dry-run", "--yes"], b"", 0),
        (["--yes"], b"", 2),
        (["--yes", ""], b"", 1),
        (["--yes", "*"], b"", 1),
        (["--yes", "--project", ""], b"", 2),
        (["--project", "/elsewhere"], b"y\n", 0),
    ],
)
def test_rm_deletes_nothing_by_accident(folder, options, answer, status):
    run("rm", folder, *options, answer=answer, status=status)
    assert ids_in(folder) == ALL


def answer_after(meanwhile, *arguments):
    with started("rm", *arguments) as process:
        asked = b""
        while not asked.endswith(b"[y/N] "):
            asked += os.read(process.stderr.fileno(), 4096) or pytest.fail(f"no question in {asked}")
        meanwhile()
        process.communicate(b"y\n")
        return process.returncode


@pytest.mark.slow
def test_rm_spares_what_came_after_its_list(folder):
    with turnlog.open(folder) as store:
        subagent = {"parent_session": "hello-v0", "origin": "subagent", "delegation_depth": 1}
        assert answer_after(lambda: store.create("late", **subagent).close(), folder, "hello-v0") == 1
        assert ids_in(folder) == sorted([*ALL, "late"])

        store.upgrade("units-v1")
        assert answer_after(lambda: store.move("units-v1", "/new"), folder, "--backups") == 1
        assert len(store.backups("units-v1")) == 2

        assert answer_after(lambda: store.create("later", cwd="/new").close(), folder, "--project", "/new") == 0
        assert set(ids_in(folder)) == {*ALL, "late", "later"} - {"units-v1"}


@pytest.mark.slow
def test_rm_frees_the_backups_of_a_whole_store(filled, location):
    assert turnlog.upgrade(filled).ok
    question = run("rm", location, "--backups", status=1).stderr
    assert re.search(rf"Delete 5 backups of 5 sessions \(.*B\) from {re.escape(filled.location)} for good", question)
    assert filled.backups("hello-v0")
    assert run("rm", location, "--backups", "--yes").stdout.endswith("5 freed, 2 unchanged\n")
    assert ids_in(location) == ALL and not any(map(filled.backups, ALL))


def test_rm_refuses_a_session_in_use(folder):
    with turnlog.open(folder) as store, store.resume("dinner-v4"):
        found = statuses("rm", folder, "dinner-v4", "units-v1", answer=b"yes\n", status=1)
    assert found == {"dinner-v4": "failed", "units-v1": "deleted"}


@pytest.mark.slow
def test_repair_lists_every_fault_and_writes_only_when_told(store, location, tmp_path):
    nameless = {key: value for key, value in user_message("Hello").items() if key != "id"}
    write_log(tmp_path / "source", "s", [("user/message", nameless), ("acme/note", {})])
    run("copy", tmp_path / "source", location)

    text = run("repair", location, status=1).stdout
    assert "at seq 0: " in text and "at seq 1: " in text and "-> no safe repair" in text
    assert statuses("repair", location, "--ignore-type", "acme/*") == {"s": "repairable"}
    assert store.backups("s") == []
    assert statuses("repair", location, "--ignore-type", "acme/*", "--apply", "--jobs", "2") == {"s": "repaired"}
    assert store.read("s").messages()[-1]["content"] == nameless["content"]


def test_repair_names_what_it_salvaged(tmp_path):
    events = [("user/message", user_message("Kept")), ("user/message", user_message("After a gap"), {"seq": 5})]
    write_log(tmp_path, "s", events)
    text = run("repair", tmp_path, "--salvage", "--apply").stdout
    [created] = set(ids_in(tmp_path)) - {"s"}
    assert text.startswith("salvaged  s\n") and f"new session: {created}\n" in text


def test_copy_suggests_the_nearest_id(folder, tmp_path):
    assert "Did you mean 'hello-v0'?" in run("copy", folder, tmp_path / "a.db", "helo-v0", status=1).stderr
