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
LANGUAGES = [*RUNNERS, "console"]
WIDTH = 110  # Of the terminal that the pages show.


def blocks(page, languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```$", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {key: value for key, value in os.environ.items() if key not in ("TURNLOG_STORE", "DSH_HOME", "COLUMNS")}
    done = subprocess.run(command, cwd=folder, env=env | {"PATH": path, "HOME": str(folder)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def typed(command, folder):
    """What a terminal shows for the command, whatever its exit status, if the folder were /home/me."""
    return run(["bash", "-c", f"export COLUMNS={WIDTH}; {{ {command}; }} 2>&1; true"], folder).replace(
        str(folder), "/home/me"
    )


def steady(output):
    """Without what depends on the day, chance or the compressor: ages, sizes, random names and padding."""
    return re.sub(r"\b\d+[smhd]\b|[\d.]+ (?:Ki|Mi)?B\b|-[0-9a-f]{8}\b", "#", output).split()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, LANGUAGES)])
def test_a_pages_examples_run_in_order(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data"))
    examples = blocks(page, LANGUAGES)
    # A page's Python examples are one program, which runs where the first of them stands.
    program = "\n".join(code for language, code in examples if language == "python")
    for language, code in examples:
        if language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE):
                assert steady(typed(command, tmp_path)) == steady(shown), command
        elif language == "sh" or program.startswith(code):
            run([*RUNNERS[language], code if language == "sh" else program], tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_its_heading(page):
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", PAGES[page].read_text())):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
