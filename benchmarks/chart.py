"""Draws the cases that were measured on both turnlog and the harness."""

from pathlib import Path

from benchmarks.cases.reading import HARNESS, TURNLOG
from benchmarks.report import duration, number
from benchmarks.results import Outcome, Run

COLOURS = {HARNESS: "#b4b9c0", TURNLOG: "#1f6fc5"}
BAR = 0.36


def compared(run: Run) -> list[Outcome]:
    return [o for o in run.cases.values() if all(side in o.series and o.series[side].samples for side in COLOURS)]


def draw(outcomes: list[Outcome], path: Path) -> None:
    """Cases differ a thousandfold, so each pair of bars has its own scale and carries its figures."""
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "turnlog", "text.parse_math": False})
    figure = Figure(figsize=(9.5, 0.9 + 0.58 * len(outcomes)), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2, sharey=True)
    panels = [
        (time_axes, "Time", "seconds", duration),
        (memory_axes, "Peak memory", "peak_mib", lambda mib: number(mib, " MiB")),
    ]
    for axes, title, attribute, show in panels:
        values = {side: [getattr(outcome.series[side], attribute) for outcome in outcomes] for side in COLOURS}
        longest = [max(pair) for pair in zip(*values.values(), strict=True)]
        for side, offset in ((HARNESS, -BAR / 2), (TURNLOG, BAR / 2)):
            rows = [row + offset for row in range(len(outcomes))]
            lengths = [value / scale for value, scale in zip(values[side], longest, strict=True)]
            bars = axes.barh(rows, lengths, BAR, color=COLOURS[side], label=side)
            axes.bar_label(bars, [show(value) for value in values[side]], padding=4, fontsize=9)
        axes.set_title(f"{title} (shorter is better)", loc="left", fontsize=11)
        axes.set(xlim=(0, 1.25), xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    time_axes.set_yticks(range(len(outcomes)), [outcome.title.replace("`", "") for outcome in outcomes])
    time_axes.invert_yaxis()
    figure.legend(*time_axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
