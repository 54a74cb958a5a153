"""The verb `redact`."""

import os
import pty
import signal

import pytest

import turnlog
from tests.cli.running import PATIENCE, objects, run, started
from tests.storage.erase.test_redact import chat, everywhere, words
from tests.support.secrets import MARKER, SECRET, holders, is_gone

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_it_reports_each_place_and_never_the_text(store, jobs):
    everywhere(store)
    arguments = "redact", store.location, "--texts", "-", "--jobs", jobs
    plan = objects(*arguments, "--dry-run", answer=SECRET.encode())
    assert holders(store) == ["fork", "s"]
    done = objects(*arguments, "--yes", answer=SECRET.encode())
    assert done["s"]["places"] == plan["s"]["places"] and done["s"]["places"]["labels"] == 1
    assert is_gone(store) and SECRET not in str(done) and "holds" not in done["s"]


def test_it_changes_nothing_without_consent(folder, tmp_path):
    (texts := tmp_path / "texts").write_text("lentil")
    assert "--yes" in run("redact", folder, "--texts", texts, status=1).stderr
    assert "--texts" in run("redact", folder, status=2).stderr
    with turnlog.open(folder) as store:
        assert holders(store, "lentil")


def test_the_prompt_does_not_show_the_text(tmp_path):
    with turnlog.open(tmp_path / "s.db") as store:
        chat(store)
        screen, terminal = pty.openpty()
        with started("redact", store.location, stdin=terminal, stdout=terminal, stderr=terminal) as process:
            shown = b""
            for question, answer in [(b"(hidden)", SECRET), (b"[y/N]", "y"), (b"1 redacted", "")]:
                while question not in shown:
                    shown += os.read(screen, 4096)
                os.write(screen, f"{answer}\n".encode())
            assert process.wait(PATIENCE) == 0
        os.close(screen)
        os.close(terminal)
        assert is_gone(store) and SECRET.encode() not in shown and b"1 in the log" in shown


@pytest.mark.parametrize(("keys", "status"), [(b"\x04", 1), (None, 130)])
def test_the_prompt_can_be_left_by_ctrl_d_or_ctrl_c(folder, keys, status):
    screen, terminal = pty.openpty()
    with started("redact", folder, stdin=terminal) as process:
        shown = b""
        while b"(hidden)" not in shown:
            shown += os.read(process.stderr.fileno(), 4096)
        os.write(screen, keys) if keys else process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == status and b"Traceback" not in process.stderr.read()
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("content", ["\ufeff{}\r\n\r\n  hunter2 \r\n", "{}\rhunter2"])
def test_a_file_of_texts_is_read_as_people_save_it(tmp_path, content):
    with turnlog.open(tmp_path / "s.db") as store:
        chat(store, says=f"{SECRET}, hunter2")
        run("redact", store.location, "--texts", "-", "--yes", answer=content.format(SECRET).encode())
        assert words(store)[0] == f"{MARKER}, {MARKER}"


@pytest.mark.parametrize("content", [SECRET.encode("utf-16"), SECRET.encode("utf-16-le"), b"", b"abc"])
def test_a_file_that_gives_no_usable_text_is_refused(folder, content):
    assert SECRET not in run("redact", folder, "--texts", "-", "--yes", answer=content, status=2).stderr


def test_an_id_with_the_text_is_not_printed(tmp_path):
    with turnlog.open(tmp_path / "s.db") as store:
        chat(store, f"chat-{SECRET}")
        done = run("redact", store.location, "--texts", "-", "--yes", answer=SECRET.encode(), status=1)
    assert SECRET not in done.stdout + done.stderr and "part of an id" in done.stdout + done.stderr
