"""The official harness in its `sdk` profile, with its own folder against connected to SQLite. Start-up is left out."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import turnlog
from benchmarks import harness
from benchmarks.results import MeasurementError, Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, require_agreement
from tests.support.scripted_model import Reply, ScriptedModel
from turnlog.adapters import deepseek

STOCK, CONNECTED = "harness, its own folder", "harness, connected to SQLite"
WARM_UP_TURNS = 3
SETTLING_SECONDS = 1  # Some plugins are still loading when the runtime first answers.


def turn(bench: Bench) -> Outcome:
    count = bench.scaled(30)

    def run_turns(home: Path, store: Path) -> Sample:
        (home.parent / "notes.txt").write_text("Buy milk.\n")
        replies = cycle([Reply(calls=(("read", {"file_path": "notes.txt"}),)), "It says to buy milk."])
        with ScriptedModel(replies) as model, harness.sdk(home, model.url, profile="sdk") as client:
            session = client.start_session("s")
            for _ in range(WARM_UP_TURNS):
                session.run("What do my notes say?")
            start = time.perf_counter()
            results = [session.run("What do my notes say?") for _ in range(count)]
            seconds = time.perf_counter() - start
        if any(result.finish_reason != "completed" for result in results):
            raise MeasurementError("a turn did not complete")
        return Sample(seconds / count, facts=_stored(store, "s"))

    return _compare(bench, "A turn of the harness with one tool call", run_turns, None, limit=1.15)


def resume(bench: Bench) -> Outcome:
    def resume_once(home: Path, store: Path) -> Sample:
        with ScriptedModel() as model, harness.sdk(home, model.url, profile="sdk") as client:
            time.sleep(SETTLING_SECONDS)
            start = time.perf_counter()
            client.resume_session("big")
            seconds = time.perf_counter() - start
        return Sample(seconds, facts=_stored(store, "big"))

    return _compare(bench, "The harness resumes `seed` (v4)", resume_once, bench.stores.as_v4("seed"), limit=1.25)


def _compare(
    bench: Bench, title: str, work: Callable[[Path, Path], Sample], sessions: Path | None, limit: float
) -> Outcome:
    """`work` is given a new home that has a copy of `sessions`, and the store that the harness uses there."""

    def take(is_connected: bool) -> Sample:
        from deepseek_harness.errors import HarnessError

        home = bench.disposable() / "home"
        if sessions:
            shutil.copytree(sessions, home / "sessions")
        store = home / ("sessions.db" if is_connected else "sessions")
        if is_connected and not deepseek.connect(store, home).ok:
            raise MeasurementError("the sessions could not be copied")
        os.sync()
        try:
            return work(home, store)
        except HarnessError as error:
            raise MeasurementError(str(error)) from error

    series = bench.alternate({STOCK: Measurement(partial(take, False)), CONNECTED: Measurement(partial(take, True))})
    require_agreement(series)
    ratio = series[CONNECTED].seconds / series[STOCK].seconds
    return Outcome(title, series, [target("time connected against its own folder", ratio, "at most", limit)])


def _stored(location: Path, session_id: str) -> dict[str, int]:
    with turnlog.open(location) as store:
        return {"events": store.cursor(session_id).next_seq}
