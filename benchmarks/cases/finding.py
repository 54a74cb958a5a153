"""The verbs by which a person finds a conversation: `grep`, and `show --last`."""

import shlex
import sys
from functools import partial
from pathlib import Path

from benchmarks import probes, service_probes
from benchmarks.cases.serving import FEW_TURNS, long_session
from benchmarks.results import Outcome, target
from benchmarks.runner import Bench, Measurement, probe, whole_process

ABSENT = "sk-live-4f9a7c"  # In no log, as when someone checks that a secret is gone.


def grep(bench: Bench) -> Outcome:
    root = shlex.quote(str(bench.stores.generated("many")))
    turnlog = f"{shlex.quote(sys.executable)} -m turnlog grep -F {ABSENT} {root}"
    commands = {
        "`zstd -dc | grep -F`": f"find {root} -name '*.zstd' -exec zstd -dc {{}} + | grep -F {ABSENT}",
        "`turnlog grep -F`": turnlog,
        "`turnlog grep -F --jobs 1`": f"{turnlog} --jobs 1",
    }
    # Status 1 says that all was searched and nothing found.
    scripts = {label: f"command -v zstd && {{ {command}; [ $? = 1 ]; }}" for label, command in commands.items()}
    series = bench.alternate(
        {label: Measurement(partial(whole_process, "sh", "-c", s)) for label, s in scripts.items()}
    )
    pipe, ours, _ = (measured.seconds for measured in series.values())
    return Outcome("Search `many`", series, [target("time against `zstd -dc | grep`", ours / pipe, "at most", 2)])


def show_last(bench: Bench) -> Outcome:
    roots: dict[int, Path] = {
        turns: long_session(bench, "zstd", turns) for turns in (FEW_TURNS, FEW_TURNS + bench.scaled(5000 - FEW_TURNS))
    }
    show = partial(probe, probes.whole_command, "show", "--last", "3")
    series = bench.alternate(
        {f"{turns:,} turns": Measurement(partial(show, root, service_probes.LONG), 9) for turns, root in roots.items()}
    )
    few, many = (measured.seconds for measured in series.values())
    growth = target(f"time at {max(roots):,} turns against {FEW_TURNS}", many / few, "at most", 1.2)
    return Outcome("`turnlog show --last 3`", series, [growth])
