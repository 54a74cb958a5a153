"""The README's loop: what its request costs late in a long turn, beside the same request from the SDK's own store."""

from functools import partial

from benchmarks import loop_probes
from benchmarks.cases.adapters import PEER
from benchmarks.results import Outcome, Sample, Series, target
from benchmarks.runner import Bench, Measurement, probe
from benchmarks.stores import url

SHAPES = {"text": False, "an image every 10 steps": True}


def request(bench: Bench) -> Outcome:
    steps = bench.scaled(300)

    def take(with_images: bool) -> Sample:
        paths = url("sqlite", bench.disposable()), bench.disposable() / "agents.db"
        return probe(loop_probes.requests_of_loop, *paths, steps, with_images)

    series, targets = {}, []
    for shape, with_images in SHAPES.items():
        name = f"`turn.messages` and `to_openai`, {shape}"
        mine = bench.alternate({name: Measurement(partial(take, with_images), 1)})[name]
        theirs = Series([Sample(each.facts["peer_microseconds"] / 1e6) for each in mine.samples], mine.error)
        series |= {f"{PEER}, {shape}": theirs, name: mine}
        targets.append(
            target(f"CPU time against `SQLiteSession`, {shape}", mine.seconds / theirs.seconds, "at most", 0.5)
        )
        if with_images:
            targets.append(
                target("fetches of each image", mine.fact("fetches") / mine.fact("images"), "exactly", 1, "")
            )
    return Outcome(f"The request for step {steps} of an agent's loop, in CPU time, on SQLite", series, targets)
