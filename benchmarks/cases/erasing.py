"""`turnlog redact`: its time against the search that it includes, and its memory on a large log."""

import shlex
import sys
from functools import partial
from pathlib import Path

import turnlog
from benchmarks import probes
from benchmarks.cases.finding import ABSENT
from benchmarks.results import MeasurementError, Outcome, Sample, target
from benchmarks.runner import Bench, Measurement, probe, whole_process

_RUNS = 3


def _phrase_of(root: Path, session_id: str) -> str:
    """The longest line of an answer, which is in a message and also cut up among the tokens of its stream."""
    with turnlog.open(root) as store:
        answer = next(event for event in store.events(session_id) if event.type == "assistant/message")
    lines: list[str] = answer.data["message"]["content"][0]["text"].split("\n")
    return max(lines, key=len).strip()


def _require_redacted(root: Path, session_id: str, phrase: str) -> None:
    with turnlog.open(root) as store:
        answer = next(event for event in store.events(session_id) if event.type == "assistant/message")
    if b"[redacted]" not in answer.line or phrase in str(answer.data):
        raise MeasurementError("the text was not redacted")


def among_many(bench: Bench) -> Outcome:
    root, texts = bench.stores.generated("many"), bench.scratch / "texts"
    texts.write_text(phrase := _phrase_of(root, "s00001"), encoding="utf-8")
    command = sys.executable, "-m", "turnlog"

    def redact() -> Sample:
        clone = bench.disposable(root)
        sample = whole_process(*command, "redact", clone, "--texts", texts, "--yes")
        _require_redacted(clone, "s00001", phrase)
        return sample

    # Status 1 says that all was searched and nothing found.
    grep = f"{shlex.join([*command, 'grep', '-F', ABSENT, str(root), '--backups'])}; [ $? = 1 ]"
    series = bench.alternate(
        {
            "`turnlog grep -F --backups`": Measurement(partial(whole_process, "sh", "-c", grep), _RUNS),
            "`turnlog redact`": Measurement(redact, _RUNS),
        }
    )
    searched, redacted = (measured.seconds for measured in series.values())
    ratio = target("time against `grep --backups`", redacted / searched, "at most", 1.5)
    return Outcome("Redact one session among `many`", series, [ratio])


def large_log(bench: Bench) -> Outcome:
    def redact(root: Path) -> Sample:
        clone, texts = bench.disposable(root), bench.scratch / "texts"
        texts.write_text(phrase := _phrase_of(root, "big"), encoding="utf-8")
        sample = probe(probes.command, "redact", clone, "--texts", texts, "--yes")
        _require_redacted(clone, "big", phrase)
        return sample

    roots = {f"{times:g} × `seed`": bench.stores.generated("seed", times) for times in (0.2, 2)}
    series = bench.alternate({label: Measurement(partial(redact, root), 1) for label, root in roots.items()})
    small, large = series.values()
    growth = target("peak memory at ten times the size", large.peak_mib / small.peak_mib, "at most", 1.5)
    return Outcome("`turnlog redact` of one large log", series, [growth])
