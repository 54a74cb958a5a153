"""The commands that `verify` and `repair` suggest work when they are pasted into a shell."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import turnlog
from tests.format.repairs import stuck
from tests.format.repairs.logs import Log, lines, put

pytestmark = pytest.mark.slow


def shell(command, cwd):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-ec", command], cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True)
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
