"""What the last page of a transcript costs as its session grows, on each kind of session."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import langgraph_probes, transcript_probes
from benchmarks.cases.langgraph import kept_thread
from benchmarks.cases.serving import FEW_TURNS, FLAT, long_session
from benchmarks.results import Outcome, target
from benchmarks.runner import Bench, Measurement, probe, require_agreement
from benchmarks.stores import url

_RUN_TURNS = 20  # Of a long LangGraph thread. Running all its turns would take the engine many minutes.


def last_page(bench: Bench) -> Outcome:
    many = FEW_TURNS + bench.scaled(5000 - FEW_TURNS)

    def of_turns(backend: str, turns: int) -> str:
        return url(backend, long_session(bench, backend, turns))

    def of_adapter(name: str, fill: Callable[[str, int], object], turns: int) -> str:
        def make(folder: Path) -> None:
            fill(url("sqlite", folder), turns)

        return url("sqlite", bench.stores.written_by_turnlog(f"{name}-{turns}-sqlite", make))

    kinds = {
        "turns, zstd folder": partial(of_turns, "zstd"),
        "turns, SQLite": partial(of_turns, "sqlite"),
        "OpenAI Agents SDK": partial(of_adapter, "items", partial(probe, transcript_probes.fill_openai_agents)),
        "Claude Agent SDK": partial(of_adapter, "entries", partial(probe, transcript_probes.fill_claude)),
        "LangGraph": lambda turns: kept_thread(bench, f"seeded-{turns}", partial(_fill_thread, turns=turns)),
    }
    series = bench.alternate(
        {
            f"{kind}, {turns:,} turns": Measurement(partial(probe, transcript_probes.last_page, make(turns)), 3)
            for kind, make in kinds.items()
            for turns in (FEW_TURNS, many)
        }
    )
    require_agreement(series)
    targets = []
    for kind in kinds:
        growth = series[f"{kind}, {many:,} turns"].seconds / series[f"{kind}, {FEW_TURNS} turns"].seconds
        targets.append(target(f"time at {many:,} turns against {FEW_TURNS}, {kind}", growth, "at most", FLAT))
    return Outcome("`transcript(last=20)` through a new store", series, targets)


def _fill_thread(location: str, turns: int) -> None:
    if turns <= 2 * _RUN_TURNS:
        probe(langgraph_probes.fill, "TurnlogSaver", location, turns)
    else:
        probe(langgraph_probes.seed, "TurnlogSaver", location, turns - _RUN_TURNS)
        probe(langgraph_probes.later_turn, "TurnlogSaver", location, _RUN_TURNS - 1)
