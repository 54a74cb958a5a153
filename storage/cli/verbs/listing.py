"""The verb `ls`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
import msgspec

from turnlog import Filter, SessionInfo, Store, Summary
from turnlog.cli import naming, options, output, tables, terminal
from turnlog.cli.reporting import for_each
from turnlog.cli.tables import Row, counted, table

_HEADING = ("ID", "TITLE", "ACTIVE", "SIZE", "PROJECT")
_ID, _TITLE, _ACTIVE, _SIZE, _PROJECT = range(5)
# What gives way on a narrow terminal, and how far. The id comes late, since it is what the next command needs.
_SHRINKING = ((_TITLE, 50), (_PROJECT, 20), (_TITLE, 24), (_PROJECT, 10), (_ID, 8), (_TITLE, 2), (_PROJECT, 2))
_DEEPEST_INDENT = 4


@click.command()
@options.store_to_read
@click.option("-n", "limit", type=click.IntRange(0), metavar="N", help="Only the N that were active last.")
@options.filters
@options.as_json
def ls(store: Store, ids: Sequence[str] | None, limit: int | None, where: Filter | None, as_json: bool) -> bool:
    """List sessions, the most recently active first.

    Subagents are shown under their parent, and the size includes backups. Logs are not checked: to learn whether a
    session opens, use verify.

    \b
    Examples:
      turnlog ls -n 20
      turnlog ls sessions.db --newer-than 7d
    """
    summaries: list[Summary] = []
    all_found = for_each(ids or (), lambda session_id: summaries.append(store.summary(session_id)))
    if ids is None:
        summaries = store.find(where, limit=limit)
    else:
        admitted = None if where is None else {summary.id for summary in store.find(where)}
        summaries = [summary for summary in summaries if admitted is None or summary.id in admitted]
        summaries = sorted(summaries, key=lambda summary: summary.last_active, reverse=True)[:limit]

    if as_json:
        output.objects(map(_as_object, summaries))
        return all_found
    shown = [summary.info for summary in summaries]
    is_whole = ids is None and where is None and (limit is None or len(shown) < limit)
    if not is_whole and (totals := store.totals()):
        short_ids = {info.id: naming.short_id(store, info.id) for info in shown} if terminal.width() else {}
    else:
        everything = shown if is_whole else store.list()
        totals = len(everything), _size_of(everything)
        short_ids = naming.shortened(info.id for info in everything) if terminal.width() else {}
    output.lines([*_listing(summaries, short_ids), _totals(shown, *totals)])
    return all_found


def _as_object(summary: Summary) -> dict[str, Any]:
    info = summary.info
    more = {"title": summary.title, "labels": summary.labels, "last_active": summary.last_active}
    return msgspec.structs.asdict(info) | {"header": info.header and info.header.to_dict()} | more


def _listing(summaries: Sequence[Summary], short_ids: Mapping[str, str]) -> Iterator[str]:
    if not summaries:
        return
    room = terminal.width()
    rows = [Row(_HEADING)]
    for summary, depth in _as_tree(summaries):
        info = summary.info
        cells = [
            short_ids.get(summary.id, summary.id),
            _title(summary, depth),
            tables.age(summary.last_active / 1000),
            tables.size(info.size + info.backups_size),
            (info.header and info.header.cwd) or "-",
        ]
        rows.append(Row(cells, [info.reason] if info.reason else []))
    yield from table(rows, right_aligned=[_ACTIVE, _SIZE], room=room, keep_end=[_PROJECT], shrinkable=_SHRINKING)


def _as_tree(summaries: Sequence[Summary]) -> Iterator[tuple[Summary, int]]:
    """Each session with its depth, and subagents after their parent. A family comes where its latest member would."""
    by_id = {summary.id: summary for summary in summaries}
    parents = {each.id: each.info.header.subagent_of for each in summaries if each.info.header}
    children = defaultdict(list)
    for summary in summaries:
        children[parents.get(summary.id)].append(summary)
    done: set[str] = set()
    for summary in summaries:
        ancestors = {summary.id}
        while summary.id not in done and (parent := parents.get(summary.id)) in by_id and parent not in ancestors:
            summary = by_id[str(parent)]
            ancestors.add(summary.id)
        pending = [(summary, 0)]
        while pending:
            summary, depth = pending.pop()
            if summary.id not in done:
                done.add(summary.id)
                yield summary, depth
                pending += [(child, depth + 1) for child in reversed(children[summary.id])]


def _title(summary: Summary, depth: int) -> str:
    info, marks = summary.info, []
    if depth:
        marks.append("  " * (min(depth, _DEEPEST_INDENT) - 1) + terminal.symbol("└", "`"))
    elif info.header and info.header.subagent_of is not None:
        marks.append("(subagent)")
    if info.header and info.header.is_seeded:
        marks.append("(fork)")
    if info.reason:
        marks.append(f"[{info.status}]")
    return " ".join([*marks, summary.title or "-"])


def _size_of(infos: Sequence[SessionInfo]) -> int:
    return sum(info.size + info.backups_size for info in infos)


def _totals(shown: Sequence[SessionInfo], count: int, size: int) -> str:
    shown_size = tables.size(_size_of(shown))
    if len(shown) < count:
        parts = [f"{len(shown)} of {counted(count, 'session')}", f"{shown_size} of {tables.size(size)}"]
    else:
        parts = [counted(len(shown), "session"), shown_size]
    if old := sum(info.status == "migration-required" for info in shown):
        parts.append(f"{old} in an old format")
    if unreadable := sum(info.reason is not None for info in shown):
        parts.append(f"{unreadable} unreadable")
    return ", ".join(parts)
