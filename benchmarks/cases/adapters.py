"""Reading the last items of a long session through the OpenAI Agents SDK's interface, beside the SDK's own store."""

from functools import partial
from pathlib import Path

from benchmarks import probes
from benchmarks.results import Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, probe, require_agreement
from benchmarks.stores import url

WINDOW = 20
PEER = "openai-agents `SQLiteSession`"
OURS = "`TurnlogSession`"
REOPENED = ", opened anew for each call"


def get_items(bench: Bench) -> Outcome:
    turns = bench.scaled(5000)

    def read(is_ours: bool, reopens: bool) -> Sample:
        def location(folder: Path) -> str:
            return url("sqlite", folder) if is_ours else str(folder / "agents.db")

        def fill(folder: Path) -> None:
            probe(probes.add_turns_of_items, location(folder), turns)

        filled = bench.stores.written_by_turnlog(f"turns-of-items-{turns}-{'ours' if is_ours else 'peer'}", fill)
        return probe(probes.get_items, location(filled), WINDOW, bench.scaled(100 if reopens else 2000), reopens)

    measurements = {
        name + REOPENED * reopens: Measurement(partial(read, name == OURS, reopens))
        for reopens in (False, True)
        for name in (PEER, OURS)
    }
    series = bench.alternate(measurements)
    require_agreement(series)
    ratio = series[OURS].seconds / series[PEER].seconds
    targets = [target("time through an open store against `SQLiteSession`", ratio, "at most", 2)]
    return Outcome(f"`get_items({WINDOW})` at {turns:,} turns, on SQLite", series, targets)
