"""The README's loop: what its request costs late in a long turn, beside the same request from the SDK's own store."""

from functools import partial

from benchmarks import loop_probes
from benchmarks.cases.adapters import PEER
from benchmarks.results import Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, probe, require_agreement
from benchmarks.stores import url

SHAPES = {"text": False, "an image every 10 steps": True}


def request(bench: Bench) -> Outcome:
    steps = bench.scaled(300)

    def ours(with_images: bool) -> Sample:
        return probe(loop_probes.request_of_loop, url("sqlite", bench.disposable()), steps, with_images)

    def peer(with_images: bool) -> Sample:
        return probe(loop_probes.request_from_sqlite_session, bench.disposable() / "agents.db", steps, with_images)

    series, targets = {}, []
    for shape, with_images in SHAPES.items():
        takes = {f"{PEER}, {shape}": peer, f"`turn.messages` and `to_openai`, {shape}": ours}
        pair = bench.alternate({name: Measurement(partial(take, with_images), 3) for name, take in takes.items()})
        require_agreement(pair)
        theirs, mine = pair.values()
        series |= pair
        targets.append(
            target(f"CPU time against `SQLiteSession`, {shape}", mine.seconds / theirs.seconds, "at most", 0.5)
        )
        if with_images:
            targets.append(
                target("fetches of each image", mine.fact("fetches") / mine.fact("images"), "exactly", 1, "")
            )
    return Outcome(f"The request for step {steps} of an agent's loop, in CPU time, on SQLite", series, targets)
