"""Restoring and listing, on the generated stores or on a folder of the user's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

import turnlog
from benchmarks import probes
from benchmarks.results import MeasurementError, Outcome, Series, Target, target
from benchmarks.runner import Bench, Measurement, in_harness, probe, require_agreement
from benchmarks.stores import BACKENDS, copy_store, size_on_disk, url

# The two rows that every comparison with the harness has. The chart looks for them.
HARNESS, TURNLOG = "harness", "turnlog"
PURE_PYTHON = "turnlog, without the compiled module"
DETAIL_RUNS = 3
MEMORY_SHARE = 0.3  # The most that a restore may take of the harness's peak.


def restore_generated(bench: Bench, profile: str, v4: bool, faster: float) -> Outcome:
    """The target is to be so many times as fast as the harness."""
    root = bench.stores.as_v4(profile) if v4 else bench.stores.generated(profile)
    copies = {backend: bench.stores.on_backend(root, "big", backend) for backend in ("jsonl", "sqlite")}
    outcome = _restore(bench, f"Restore `{profile}` ({'v4' if v4 else 'v0'})", root, "big", copies)
    ours, theirs, sqlite = (outcome.series[label] for label in (TURNLOG, HARNESS, "turnlog, sqlite"))
    targets = [
        _faster(outcome.series, faster),
        target("peak memory against the harness", ours.peak_mib / theirs.peak_mib, "at most", MEMORY_SHARE),
        target("time on SQLite against the zstd folder", sqlite.seconds / ours.seconds, "at most", 1.5),
    ]
    return msgspec.structs.replace(outcome, targets=targets)


def restore_own(bench: Bench, root: Path, session_id: str | None) -> Outcome:
    with turnlog.open(root) as store:
        infos = [store.stat(session_id)] if session_id else [info for info in store.list() if not info.reason]
    if not infos:
        raise MeasurementError(f"{root} holds no session to restore")
    chosen = max(infos, key=lambda info: info.size)
    own_backend = "zstd" if chosen.location.endswith(".zstd") else "jsonl"
    copies = {backend: bench.scratch / backend for backend in BACKENDS if backend != own_backend}
    for backend, folder in copies.items():
        folder.mkdir()
        copy_store(str(root), url(backend, folder), chosen.id)
    return _restore(bench, f"Restore {chosen.id!a} (v{chosen.stored_version})", root, chosen.id, copies)


def _restore(bench: Bench, title: str, root: Path, session_id: str, copies: dict[str, Path]) -> Outcome:
    def detail(function: Callable[..., object], *arguments: object, size: int | None = None) -> Measurement:
        return Measurement(partial(probe, function, *arguments), DETAIL_RUNS, size)

    with turnlog.open(root) as store:
        log = store.stat(session_id)
    measurements = _restore_on_both(root, session_id, log.size)
    in_python = partial(probe, probes.restore, root, session_id, pure_python=True)
    measurements[PURE_PYTHON] = Measurement(in_python, DETAIL_RUNS, log.size)
    for backend, folder in copies.items():
        on_backend = detail(probes.restore, url(backend, folder), session_id, size=size_on_disk(folder))
        measurements[f"turnlog, {backend}"] = on_backend
    measurements |= {
        "turnlog, every payload decoded": detail(probes.restore, root, session_id, True),
        "turnlog, up to migration": detail(probes.read_unvalidated, root, session_id),
        "turnlog, up to parsing": detail(probes.read_rows, root, session_id),
        "turnlog, up to decompression": detail(probes.read_blocks, root, session_id),
    }
    if log.location.endswith(".zstd"):
        measurements["floor: zstandard alone"] = detail(probes.decompress, log.location)
    series = bench.alternate(measurements)
    require_agreement(series)
    blocks, rows, events = (series[f"turnlog, up to {s}"].seconds for s in ("decompression", "parsing", "migration"))
    whole = series[TURNLOG].seconds
    stages = {"decompress": blocks, "parse": rows - blocks, "migrate": events - rows, "validate": whole - events}
    return Outcome(title, series, stages=stages)


def restore_among_many(bench: Bench) -> Outcome:
    series = bench.alternate(_restore_on_both(bench.stores.generated("many"), "s00000"))
    require_agreement(series)
    return Outcome("Restore one v0 session of `many`", series, [_faster(series, 10)])


def _restore_on_both(root: Path, session_id: str, size: int | None = None) -> dict[str, Measurement]:
    return {
        HARNESS: Measurement(partial(in_harness, "time-restore", root, session_id), stored_bytes=size),
        TURNLOG: Measurement(partial(probe, probes.restore, root, session_id), stored_bytes=size),
    }


def list_many(bench: Bench) -> Outcome:
    series = list_own(bench, bench.stores.generated("many")).series
    return Outcome("List `many`", series, [_faster(series, 8)])


def list_own(bench: Bench, root: Path) -> Outcome:
    theirs, ours = partial(in_harness, "time-list", root), partial(probe, probes.list_sessions, root)
    return Outcome("List the folder", bench.alternate({HARNESS: Measurement(theirs), TURNLOG: Measurement(ours)}))


def list_sqlite(bench: Bench) -> Outcome:
    count = bench.scaled(20_000)

    def fill(folder: Path) -> None:
        with turnlog.open(url("sqlite", folder)) as store:
            for number in range(count):
                store.create(f"s{number}", cwd=f"/home/user/project{number % 20}").close()

    folder = bench.stores.written_by_turnlog(f"sessions-{count}-sqlite", fill)
    take = partial(probe, probes.list_counting_queries, url("sqlite", folder), "s0")
    series = bench.alternate({TURNLOG: Measurement(take, DETAIL_RUNS, size_on_disk(folder))})
    queries = target("queries", series[TURNLOG].fact("queries"), "exactly", 1, unit="")
    return Outcome(f"List {count:,} sessions in SQLite", series, [queries])


def _faster(series: dict[str, Series], times: float) -> Target:
    return target("speed against the harness", series[HARNESS].seconds / series[TURNLOG].seconds, "at least", times)
