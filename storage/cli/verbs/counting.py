"""The verb `usage`."""

from collections.abc import Iterator, Sequence
from typing import Any

import click

import turnlog
from turnlog import Filter, Store, UsageTable
from turnlog.cli import options, output, reporting, terminal
from turnlog.cli.tables import Row, counted, table

_COLUMNS = {
    "answers": "ANSWERS",
    "inputTokens": "INPUT",
    "cacheReadTokens": "CACHE READ",
    "cacheWriteTokens": "CACHE WRITE",
    "outputTokens": "OUTPUT",
}


@click.command()
@options.store_to_read
@click.option(
    "--by",
    default="model",
    metavar="KEY,...",
    help="One row for each model (the default), project, day, session or label:KEY.",
)
@click.option("--cost", is_flag=True, help="Add the list price in US dollars. Needs the extra `prices`.")
@options.filters
@options.jobs_or_cores
@options.event_types
@options.as_json
def usage(
    store: Store, ids: Sequence[str] | None, by: str, cost: bool, where: Filter | None, jobs: int | None, as_json: bool
) -> bool:
    """Count the tokens that sessions and their subagents have used.

    What a fork has inherited counts once. INPUT leaves out what was read from a cache or written to one.

    \b
    Examples:
      turnlog usage --by model,day --cost
      turnlog usage sessions.db --by label:user --json
    """
    keys = list(dict.fromkeys(key.strip() for key in by.split(",")))
    jobs = jobs or reporting.worthwhile_processes(store, ids)
    with reporting.processes(jobs) as executor, reporting.progress_bar("Counting") as progress:
        rows = turnlog.usage(store, ids, where=where, by=keys, cost=cost, executor=executor, progress=progress)
    if as_json:
        output.objects(rows)
    else:
        output.lines([*_table(rows, keys), *_remarks(rows.total)] if rows else ["no answers"])
    for failure in rows.failures:
        output.error(f"session {failure.id!r} is not counted: {failure.reason}")
    return rows.ok


def _table(rows: UsageTable, keys: Sequence[str]) -> Iterator[str]:
    columns = {name: heading for name, heading in _COLUMNS.items() if rows.total[name] or "cache" not in name}
    if "cost" in rows.total:
        columns["cost"] = "COST"
    grid = [[*(key.removeprefix("label:").upper() for key in keys), *columns.values()]]
    grid += [[*(row[key] or "-" for key in keys), *(_cell(row, name) for name in columns)] for row in rows]
    if len(rows) > 1:
        grid.append(["total", *[""] * (len(keys) - 1), *(_cell(rows.total, name) for name in columns)])
    return table(
        list(map(Row, grid)),
        right_aligned=range(len(keys), len(grid[0])),
        room=terminal.width(),
        shrinkable=[(index, least) for least in (24, 10) for index in range(len(keys))],
        keep_end=[index for index, key in enumerate(keys) if key == "project"],
    )


def _cell(row: dict[str, Any], name: str) -> str:
    if name != "cost":
        return f"{row[name]:,}"
    if row["cost"] is None:
        return "unpriced"
    return f"${row['cost']:,.2f}" if row["cost"] >= 0.1 else f"${row['cost']:.4f}"


def _remarks(total: dict[str, Any]) -> Iterator[str]:
    if count := total["answersWithoutUsage"]:
        yield f"{counted(count, 'answer')} had no token counts."
    if count := total.get("answersUnpriced"):
        yield f"The cost leaves out {counted(count, 'answer')} from models without a known price."
