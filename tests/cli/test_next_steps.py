"""The commands that `verify` and `repair` suggest work when they are pasted into a shell."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

import turnlog
from tests.cli.running import EXAMPLES, environment
from tests.format.repairs import stuck
from tests.format.repairs.logs import Log, lines, put
from turnlog.cli import next_steps
from turnlog.config import Settings

pytestmark = pytest.mark.slow
STUCK = EXAMPLES.parent / "stuck"


def shell(command, cwd, flags="-ec"):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = environment(PATH=path, DSH_HOME=str(cwd / "the home"))
    done = subprocess.run(["bash", flags, command], cwd=cwd, env=variables, capture_output=True)
    return done.returncode, done.stdout.decode().splitlines()


def test_the_last_line_of_verify_mends_everything(tmp_path):
    split, odd = Log(4, "split"), Log(0, "odd").exchange("q", "a")
    stuck.a_summary_that_hides_a_call(split)
    odd.add("acme/it's $(touch x)", {}), odd.add("acme/own", {})
    with turnlog.open(tmp_path / "my sessions") as store:
        put(store, split), put(store, odd)
    verify = "turnlog verify 'my sessions' --event-type acme/own"

    status, lines = shell(verify, tmp_path)

    assert (status, lines[-3]) == (1, "2 sessions: 1 refused, 1 needs-repair")
    assert shell(lines[-1], tmp_path)[0] == 0
    status, lines = shell(verify, tmp_path)
    assert (status, lines[-1], (tmp_path / "x").exists()) == (0, "2 sessions: 2 ok", False)


def test_what_repair_leaves_to_do_leaves_nothing(tmp_path):
    private, moved = Log(4, "private", cwd=str(tmp_path)), Log(0, "moved", cwd="C:\\gone")
    stuck.a_private_block(private), stuck.a_result_twice(moved)
    with turnlog.open(tmp_path / "sessions") as store:
        put(store, private), put(store, moved), put(store, Log(3, "old").exchange("q", "a"))

    _, lines = shell("turnlog repair sessions --apply", tmp_path)

    steps = lines[lines.index("Left to do:") + 1 :]
    assert [line.split()[1] for line in steps if not line.startswith("#")] == ["repair", "mv", "upgrade"]
    assert shell("\n".join(steps), tmp_path)[0] == 0
    assert shell("turnlog repair sessions --apply", tmp_path) == (0, ["3 sessions: 3 sound"])
    with turnlog.open(tmp_path / "sessions") as store:
        assert store.stat("moved").header.cwd == str(tmp_path)


def test_a_single_log_is_mended_in_a_copy(tmp_path):
    stuck.a_result_twice(log := Log(4))
    (tmp_path / "one.jsonl").write_bytes(b"".join(lines(log.rows())))
    assert shell(shell("turnlog verify one.jsonl", tmp_path)[1][-1], tmp_path)[0] == 0
    assert shell("turnlog verify sessions.db", tmp_path) == (0, ["ok  s", "1 session: 1 ok"])


@pytest.mark.parametrize("configured", [False, True])
@pytest.mark.parametrize(("words", "left"), [("", set()), ("bre", {"pancakes"}), ("--exclude bread", {"bread"})])
def test_verify_names_the_store_that_it_fell_back_to(tmp_path, configured, words, left):
    sessions = shutil.copytree(STUCK, tmp_path / ("my store" if configured else "the home/sessions"))
    if configured:
        (tmp_path / "turnlog.toml").write_text('stores.main = "my store"')
    assert shell(shell(f"turnlog verify {words}", tmp_path)[1][-1], tmp_path)[0] == 0
    with turnlog.open(sessions) as store:
        assert {each.id for each in turnlog.verify(store).failures} == left


def test_a_password_from_the_configuration_is_not_needed_to_paste(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNLOG_STORE", url := "postgresql://ann:secret@127.0.0.1/sessions")
    store = SimpleNamespace(settings=Settings(url), is_read_only=False)
    report = turnlog.Report([turnlog.Verdict("s", "refused", repairable=True)])
    with click.Context(click.Command("verify")) as context:
        context.params["store"] = None
        assert next_steps.after_verify(store, report, None)[-1] == "turnlog repair --apply"


def test_the_steps_after_a_move_work_in_the_projects_folder(tmp_path):
    (tmp_path / "project").mkdir()
    with turnlog.open(tmp_path / "sessions") as store:
        put(store, Log(4, "moved", cwd="C:\\gone").exchange("q", "a")), put(store, Log(3, "old").exchange("q", "a"))
    _, lines = shell("turnlog repair sessions --apply", tmp_path)
    assert shell("\n".join(lines[lines.index("Left to do:") + 1 :]), tmp_path / "project")[0] == 0
    assert shell("turnlog repair sessions --apply", tmp_path) == (0, ["2 sessions: 2 sound"])


@pytest.mark.parametrize("command", ["verify", "repair", "repair --apply"])
def test_the_way_to_copy_a_log_works_with_spaces_in_its_name(tmp_path, command):
    shutil.copy(STUCK / "_no-cwd/bread/session.jsonl", tmp_path / "my log.jsonl")
    last = shell(f"turnlog {command} 'my log.jsonl' 2>&1", tmp_path)[1][-1]
    assert shell(last.split("`")[1] if "`" in last else last, tmp_path)[0] == 0


def test_the_copy_to_mend_is_not_a_database_that_is_there(tmp_path):
    shutil.copy(STUCK / "_no-cwd/bread/session.jsonl", tmp_path / "one.jsonl")
    shell(f"turnlog copy {STUCK} sessions.db pancakes", tmp_path)
    assert shell(shell("turnlog verify one.jsonl", tmp_path)[1][-1], tmp_path)[0] == 0
    assert shell("turnlog verify sessions-2.db", tmp_path) == (0, ["ok  bread", "1 session: 1 ok"])
    assert shell("turnlog backups sessions.db", tmp_path) == (0, ["no backups"])


def test_a_copy_is_mended_though_another_session_cannot_be_copied(tmp_path):
    export = shutil.copytree(STUCK / "_no-cwd/bread", tmp_path / "export")
    (export / "subagents/x").mkdir(parents=True)
    (export / "subagents/x/session.jsonl").write_text("junk\n")
    shell(shell("turnlog verify export", tmp_path)[1][-1], tmp_path, "-c")
    assert shell("turnlog verify sessions.db", tmp_path) == (0, ["ok  bread", "1 session: 1 ok"])


def test_no_copy_is_suggested_of_a_file_that_copy_refuses(tmp_path):
    with turnlog.open(tmp_path / "sessions") as store:
        with store.create("s") as writer:
            for _ in range(3):
                with writer.turn(system="") as turn:
                    turn.user("q"), turn.assistant("a")
        log = Path(store.stat("s").location)
    damaged = bytearray(log.read_bytes())
    damaged[damaged.rindex(b"\x28\xb5\x2f\xfd") - 1] ^= 1  # The checksum of the last frame but one.
    log.write_bytes(damaged), (tmp_path / "one.zstd").write_bytes(damaged)
    last = shell("turnlog verify one.zstd", tmp_path)[1][-1]
    assert last == "turnlog repair FOLDER --apply --salvage"
    assert "1 session: 1 salvaged" in shell(last.replace("FOLDER", "sessions"), tmp_path)[1]


def test_a_log_with_a_hole_leads_to_salvage(tmp_path):
    rows = Log(4).exchange("q", "a").exchange("lost", "b").rows()
    with turnlog.open(tmp_path / "sessions") as store:
        put(store, [row for row in rows if row.get("data", {}).get("id") != "u-lost"])
    assert shell("turnlog verify sessions", tmp_path)[1][-1] == "turnlog repair sessions --apply --salvage"
    assert shell("turnlog repair sessions --apply", tmp_path)[1][-1] == "turnlog repair sessions --apply --salvage s"


def test_the_repair_page_shows_real_output(tmp_path):
    root = Path(__file__).parents[2]
    shutil.copytree(root / "examples/stuck", tmp_path / "sessions")
    page = (root / "docs/repair.md").read_text(encoding="utf-8")
    for command in ("turnlog verify sessions", "turnlog repair sessions --apply"):
        assert "\n".join(["```text", *shell(command, tmp_path)[1], "```"]) in page
