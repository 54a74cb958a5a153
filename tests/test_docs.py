"""The examples in the documentation run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
RUNNERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-euo", "pipefail", "-c"]}


def blocks(page, languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```$", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {key: value for key, value in os.environ.items() if key != "TURNLOG_STORE"}
    done = subprocess.run(command, cwd=folder, env=env | {"PATH": path, "HOME": str(folder)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, RUNNERS)])
def test_a_pages_examples_run_in_order(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data"))
    examples = blocks(page, RUNNERS)
    # A page's Python examples are one program, which runs where the first of them stands.
    program = "\n".join(code for language, code in examples if language == "python")
    for language, code in examples:
        if language == "sh" or program.startswith(code):
            run([*RUNNERS[language], code if language == "sh" else program], tmp_path)


def test_the_readmes_rescue_brings_a_store_back(tmp_path):
    home = shutil.copytree(ROOT / "examples/sessions", tmp_path / ".dsh/sessions")
    [log] = home.glob("*/hello-v0/session.jsonl")
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(lines + lines[-2:]))
    [rescue] = [code for _, code in blocks("README.md", ["bash"]) if "repair" in code]
    assert "6 ok, 1 refused" in run(["bash", "-c", rescue], tmp_path)
    assert run(["turnlog", "ls", home], tmp_path).count("old format") == 0
    assert "7 ok" in run(["turnlog", "verify", home], tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_its_heading(page):
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", PAGES[page].read_text())):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
