"""The cases by name, in the order in which they run and are reported."""

from collections.abc import Callable
from functools import partial

from benchmarks.cases import (
    adapters,
    baseline,
    batches,
    commands,
    connected,
    erasing,
    finding,
    forking,
    langgraph,
    live,
    loop,
    reading,
    s3,
    serving,
    transcripts,
    watching,
    writing,
)
from benchmarks.results import Outcome
from benchmarks.runner import Bench

Case = Callable[[Bench], Outcome]

CASES: dict[str, Case] = {
    "restore-seed": partial(reading.restore_generated, profile="seed", v4=False, faster=4),
    "restore-long": partial(reading.restore_generated, profile="long", v4=False, faster=3.5),
    "restore-seed-v4": partial(reading.restore_generated, profile="seed", v4=True, faster=3),
    "restore-long-v4": partial(reading.restore_generated, profile="long", v4=True, faster=3),
    "resume-seed-v4": serving.resume_seed,
    "fork": forking.fork,
    "restore-among-many": reading.restore_among_many,
    "list-many": reading.list_many,
    "list-sqlite": reading.list_sqlite,
    "request": serving.request,
    "load": live.load,
    "round-trips": live.round_trips,
    "live-bytes": live.stored_bytes,
    "request-s3": serving.request_on_s3,
    "request-s3-open": s3.chat_request,
    "find": serving.find,
    "watchers": watching.watchers,
    "watchers-notify": watching.notifying,
    "jobs-network": batches.over_network,
    "jobs-named": batches.named,
    "large-folder": batches.large_folder,
    "append": writing.append,
    "append-adapter": writing.append_through_adapter,
    "loop-request": loop.request,
    "langgraph-size": langgraph.size,
    "langgraph-speed": langgraph.speed,
    "get-items": adapters.get_items,
    **{f"{verb}-seed": partial(commands.on_large_log, verb=verb) for verb in ("verify", "copy", "upgrade", "cat")},
    **{f"{verb}-many": partial(commands.on_many_sessions, verb=verb) for verb in ("verify", "upgrade")},
    "copy-many": commands.copy_many,
    "usage-many": commands.usage_of_many,
    "grep-many": finding.grep,
    "redact-many": erasing.among_many,
    "redact-seed": erasing.large_log,
    "show-last": finding.show_last,
    "transcript-last": transcripts.last_page,
    "connected-turn": connected.turn,
    "connected-resume": connected.resume,
    "start": commands.start,
}


def against(commit: str) -> dict[str, Case]:
    """The further cases that compare this checkout with an earlier commit."""
    cases = {"append": baseline.append, "request": baseline.request}
    return {f"baseline-{name}": partial(case, commit=commit) for name, case in cases.items()}
