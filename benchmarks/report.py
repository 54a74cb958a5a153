"""A run as Markdown, which reads well enough in a terminal and can be pasted into docs/performance.md."""

import math
from collections.abc import Sequence

from benchmarks.results import Outcome, Run, Series

NO_FIGURE = "-"


def markdown(run: Run) -> str:
    parts = ["\n".join(f"- {name}: {value}" for name, value in run.setting.items())]
    targets = [
        [f"`{name}`", t.what, number(t.measured, t.unit), f"{t.bound} {t.limit:.3g}{t.unit}", t.verdict]
        for name, outcome in run.cases.items()
        for t in outcome.targets
    ]
    if targets:
        parts += ["### Targets", _table(["Case", "Figure", "Measured", "Target", "Verdict"], targets)]
    if staged := [outcome for outcome in run.cases.values() if outcome.stages]:
        rows = [[outcome.title, *map(duration, outcome.stages.values())] for outcome in staged]
        parts += ["### Where the time goes", _table(["Case", *map(str.capitalize, staged[0].stages)], rows)]
    for outcome in run.cases.values():
        parts += [f"### {outcome.title}", *_details(outcome)]
    return "\n\n".join(parts) + "\n"


def number(value: float, unit: str = "") -> str:
    """Three significant digits, and never an exponent."""
    return NO_FIGURE if math.isnan(value) else f"{float(f'{value:.3g}'):,g}{unit}"


def duration(seconds: float) -> str:
    return number(seconds, " s") if abs(seconds) >= 1 else number(seconds * 1000, " ms")


def _details(outcome: Outcome) -> list[str]:
    # An error may quote a log, and goes to a terminal.
    failures = [f"Failed: {repr(error)[1:-1]}" for error in outcome.errors]
    if not outcome.series:
        return failures
    first = next(iter(outcome.series.values()))
    rows = [[label, *_figures(series, first)] for label, series in outcome.series.items()]
    heads = ["", "Median", "Range", "Runs", "Time ratio", "Peak memory", "Memory ratio", "On disk"]
    facts = {name: count for s in outcome.series.values() if s.samples for name, count in s.samples[0].facts.items()}
    counted = [", ".join(f"{name}: {count:,}" for name, count in facts.items()).capitalize() + "."] if facts else []
    return [*counted, _table(heads, rows), *failures]


def _figures(series: Series, first: Series) -> list[str]:
    times = [sample.seconds for sample in series.samples]
    return [
        duration(series.seconds),
        f"{duration(min(times))} to {duration(max(times))}" if len(times) > 1 else NO_FIGURE,
        str(len(times)),
        number(series.seconds / first.seconds, "×"),
        number(series.peak_mib, " MiB"),
        number(series.peak_mib / first.peak_mib, "×"),
        number(series.stored_bytes / 2**20, " MiB") if series.stored_bytes else NO_FIGURE,
    ]


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns without a figure are left out."""
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    columns = [column for column in zip(heads, *rows, strict=True) if set(column[1:]) != {NO_FIGURE}]
    padded = []
    for head, *cells in columns:
        width = max(3, *map(len, [head, *cells]))
        padded.append([head.ljust(width), "-" * width, *(cell.ljust(width) for cell in cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
