"""What is installed from a wheel or from git works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from benchmarks import harness
from tests.support.connected import running

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"storage": "turnlog", "backends": "turnlog/backends", "format": "turnlog/format"}
HAS_COMPILER = bool(shutil.which(sysconfig.get_config_var("CC").split()[0]))


def run(*command, **how):
    done = subprocess.run(command, capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    """A copy, since building leaves files behind."""
    project = tmp_path / "project"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    return project


def as_wheel(project):
    run(sys.executable, "-m", "build", project)  # The wheel is made from the source distribution.
    [wheel] = (project / "dist").glob("*-cp311-abi3-*.whl")
    sources = {
        f"{package}/{path.relative_to(project / folder)}"
        for folder, package in FOLDERS.items()
        for path in (project / folder).rglob("*")
        if path.is_file()
    }
    built = {"turnlog/format/_scanner.abi3.so"} if HAS_COMPILER else set()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == sources | built
    return wheel


def as_git_url(project):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "all"]):
        run("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(("publish", "with_compiler"), [(as_wheel, HAS_COMPILER), (as_git_url, False)])
def test_a_fresh_install_runs_the_readmes_job(project, tmp_path, publish, with_compiler):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", publish(project), env=os.environ | {"CC": str(tmp_path / "missing")})
    shutil.rmtree(project)
    shutil.copytree(ROOT / "examples/sessions", tmp_path / "examples/sessions")
    [line] = [line for line in (ROOT / "README.md").read_text().splitlines() if ".venv/bin/turnlog copy" in line]
    job = line.rpartition(".venv/bin/turnlog")[2].split()
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TURNLOG_PURE_PYTHON")}
    version = run(tmp_path / "venv/bin/turnlog", "--version", env=env)
    assert version.endswith("(with the compiled module)\n" if with_compiler else "(pure Python)\n")
    assert "7 copied" in run(tmp_path / "venv/bin/turnlog", *job, cwd=tmp_path, env=env)
    assert "7 sessions" in run(tmp_path / "venv/bin/turnlog", "ls", "sessions.db", cwd=tmp_path, env=env)
    if publish is as_wheel:
        the_installed_plugin_keeps_a_session(tmp_path, env)


def the_installed_plugin_keeps_a_session(folder, env):
    if reason := harness.why_unavailable():
        pytest.skip(reason)
    run(folder / "venv/bin/turnlog", "connect", "sessions.db", "--home", "home", cwd=folder, env=env)
    assert (folder / "home/cordis.patch.yml").read_text().count(str(folder / "venv")) == 2  # The plugin, and Python.
    with running(folder / "home", ["Stored from a wheel."]) as dsh:
        dsh.say(dsh.client.start_session("new"), "Hello.")
    assert "Stored from a wheel." in run(folder / "venv/bin/turnlog", "cat", "sessions.db", "new", cwd=folder, env=env)


def test_reading_a_folder_imports_nothing_heavy():
    script = f"""
import sys, turnlog
with turnlog.open({str(ROOT / "examples/sessions")!r}) as store:
    store.read(store.list()[0].id)
print(sorted({{"asyncio", "click", "fsspec", "rich", "sqlalchemy"}} & set(sys.modules)))
"""
    assert run(sys.executable, "-c", script) == "[]\n"
