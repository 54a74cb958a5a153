"""The command: chooses the cases, runs them and writes the results."""

import fnmatch
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import metadata, util
from pathlib import Path

import click
import msgspec

import turnlog
from benchmarks import chart, harness, report
from benchmarks.cases import CASES, Case, against, reading
from benchmarks.results import MeasurementError, Outcome, Run
from benchmarks.runner import Bench
from benchmarks.stores import Stores
from turnlog.format import scanning

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command(epilog=f"\b\nCases:\n  {(chr(10) + '  ').join(CASES)}\nWith --folder:\n  restore\n  list")
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@click.option("--folder", type=FOLDER, help="Measure this sessions folder in place of the generated stores.")
@click.option("--session", metavar="ID", help="The session of --folder to restore.  [default: the largest]")
@click.option("--baseline", metavar="COMMIT", help="Also run the cases that compare with this commit: baseline-*.")
@click.option(
    "--cache",
    type=FOLDER,
    default=Path.home() / ".cache" / "turnlog-benchmarks",
    help="Where stores are kept and writes are measured.  [default: ~/.cache/turnlog-benchmarks]",
)
@click.option("--output", type=FOLDER, default="build/benchmarks", show_default=True, help="Where results go.")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiply every size by this.")
@click.option("--runs", type=click.IntRange(1), help="Samples of everything.  [default: 5, and fewer of slow ones]")
def main(
    patterns: tuple[str, ...],
    folder: Path | None,
    session: str | None,
    baseline: str | None,
    cache: Path,
    output: Path,
    scale: float,
    runs: int | None,
) -> None:
    """Measure turnlog beside the official DeepSeek Harness.

    Runs every case, or those that match a CASE such as 'restore-*'. Prints Markdown, and writes it with JSON and a
    chart. The exit status is 1 if something could not be measured, and 3 if a target is missed at scale 1.
    """
    if sys.platform != "linux":
        raise click.ClickException("the benchmarks need Linux, where a process can tell its own peak memory")
    if harness.why_unavailable() or not util.find_spec("matplotlib"):
        raise click.ClickException("the benchmarks need their extra: pip install '.[bench]'")
    if session and not folder:
        raise click.UsageError("--session needs --folder")
    if folder and not folder.is_dir():
        raise click.UsageError(f"there is no folder {folder}")
    if folder and (cache.is_relative_to(folder) or output.is_relative_to(folder)):
        raise click.UsageError("--folder is never written to, so --cache and --output must lie outside it")
    generated = CASES | (against(baseline) if baseline else {})
    cases = _select(_own_cases(folder, session) if folder else generated, patterns)

    cache.mkdir(parents=True, exist_ok=True)
    output.mkdir(parents=True, exist_ok=True)
    stores = Stores(cache, scale)
    run = Run(_setting(cache, scale), {})
    for name, case in cases.items():  # The results are saved as they come, since a whole run is long.
        run.cases[name] = _run_case(name, case, stores, runs)
        (output / "results.md").write_text(report.markdown(run), encoding="utf-8")
        (output / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(run)) + b"\n")

    click.echo(report.markdown(run), nl=False)
    (output / "chart.svg").unlink(missing_ok=True)
    if outcomes := chart.compared(run):
        chart.draw(outcomes, output / "chart.svg")
    click.echo(f"results are in {output}", err=True)
    sys.exit(exit_status(run, scale))


def exit_status(run: Run, scale: float) -> int:
    if any(outcome.errors for outcome in run.cases.values()):
        return 1
    verdicts = {each.verdict for outcome in run.cases.values() for each in outcome.targets}
    return 3 if "MISSED" in verdicts and scale == 1 else 0


def _own_cases(folder: Path, session: str | None) -> dict[str, Case]:
    restore = partial(reading.restore_own, root=folder, session_id=session)
    return {"restore": restore, "list": partial(reading.list_own, root=folder)}


def _select(cases: dict[str, Case], patterns: tuple[str, ...]) -> dict[str, Case]:
    for pattern in patterns:
        if not fnmatch.filter(cases, pattern):
            raise click.UsageError(f"no case matches {pattern!r}. The cases are {', '.join(cases)}")
    return {name: case for name, case in cases.items() if any(fnmatch.fnmatch(name, p) for p in patterns or ["*"])}


def _run_case(name: str, case: Case, stores: Stores, runs: int | None) -> Outcome:
    start = time.monotonic()
    # Beside the cache, since the system's temporary folder may be in memory, where a sync is free.
    with tempfile.TemporaryDirectory(dir=stores.cache, prefix="unfinished-") as scratch:
        try:
            outcome = case(Bench(stores, Path(scratch), runs))
        except (MeasurementError, harness.HarnessError, turnlog.TurnlogError) as error:
            outcome = Outcome(f"`{name}`", error=str(error))
    click.echo(f"{name} {'FAILED after' if outcome.errors else 'took'} {time.monotonic() - start:.0f} s", err=True)
    return outcome


def _setting(cache: Path, scale: float) -> dict[str, str]:
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = subprocess.check_output(["df", "--output=fstype", cache], text=True).split()[-1]
    packages = ("turnlog", "deepseek-harness-sdk", "msgspec", "cramjam", "zstandard", "sqlalchemy")
    versions = [f"Python {platform.python_version()}", *(f"{name} {metadata.version(name)}" for name in packages)]
    return {
        "Machine": f"{processors[0]}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, Linux, {filesystem}",
        "Versions": ", ".join(versions),
        "Compiled module": "in use" if scanning.is_compiled else "NOT in use (the targets are set with it)",
        "Scale": "1" if scale == 1 else f"{scale:g} (the targets are set for scale 1)",
    }


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
