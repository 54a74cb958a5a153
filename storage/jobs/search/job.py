"""Searching what was said in many sessions. It keeps no index."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from turnlog.backends import Entry
from turnlog.core.fingerprints import WholeRows
from turnlog.core.read import SessionReader
from turnlog.filter import Filter
from turnlog.format.errors import REFUSALS, ConfigError
from turnlog.jobs.runner import Job
from turnlog.jobs.search.prefilter import Prefilter
from turnlog.jobs.search.said import texts_of
from turnlog.report import Found, Match, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

_SPECIAL = re.compile(r"[.^$*+?{}\[\]\\|()]")


def search(
    store: Store,
    pattern: str,
    ids: Iterable[str] | None = None,
    *,
    ignore_case: bool = False,
    fixed: bool = False,
    backups: bool = False,
    most: int | None = None,
    where: Filter | None = None,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> Report:
    """Find the lines of messages that match a regular expression, or contain a `fixed` string.

    Statuses: `matched`, `no-match`. With `backups`, the search is also of backups, torn tails and answers that broke
    off. `most` limits the matches of each session.
    """
    query = _Query(pattern, ignore_case, fixed)
    task = partial(_search, query=query, backups=backups, most=most)
    return Job(store, ids, where, progress, with_subagents=False).run(task, executor)


class _Query:
    def __init__(self, pattern: str, ignore_case: bool, fixed: bool) -> None:
        try:
            self._regex = re.compile(re.escape(pattern) if fixed else pattern, re.IGNORECASE if ignore_case else 0)
        except (re.error, RecursionError, OverflowError) as error:
            raise ConfigError(f"{pattern!r} is not a regular expression: {error}") from None
        self.prefilter = Prefilter(pattern, ignore_case) if fixed or not _SPECIAL.search(pattern) else None

    def lines_in(self, text: str) -> list[str]:
        return list(filter(self._regex.search, text.replace("\r\n", "\n").split("\n")))


def _search(sessions: SessionReader, session_id: str, *, query: _Query, backups: bool, most: int | None) -> Found:
    entry = sessions.entry(session_id)
    matches: list[Match] = []
    refusal = None
    for backup in [None, *(log.name for log in entry.backups if backups)]:
        try:
            room = None if most is None else most - len(matches)
            for match in islice(_matches_in_log(sessions, entry, backup, query, is_thorough=backups), room):
                matches.append(match)  # One by one, so that those before a refusal are kept.
        except REFUSALS as error:
            refusal = refusal or (f"its backup {backup} cannot be read: {error.reason}" if backup else error.reason)
    for name in entry.tails if backups else ():
        matches += _matches_in_tail(sessions.backend.read_tail(session_id, name), query)
    status = "refused" if refusal else "matched" if matches else "no-match"
    return Found(session_id, status, refusal, matches=tuple(matches[:most]))


def _matches_in_log(
    sessions: SessionReader, entry: Entry, backup: str | None, query: _Query, *, is_thorough: bool
) -> Iterator[Match]:
    # An answer that broke off is stored only as tokens, in which no prefilter could find a string.
    prefilter = None if is_thorough else query.prefilter
    if prefilter:
        with sessions.backend.read(entry.id, backup=backup) as reader:
            if not any(map(prefilter.may_match, reader.blocks())):
                return
    # Subagents add no text to their parent, and a log that breaks a rule is still worth searching.
    with sessions.open_log(entry, backup, validate=False, with_subagents=False) as log:
        rows, queued = WholeRows(log.reader), set()
        for event in log.restoration.events(rows):
            if prefilter and not prefilter.may_match(event.line):
                continue
            for spellings in texts_of(event, with_attempts=is_thorough):
                # The harness queues a prompt before it sends it, and a compaction's summary is stored twice.
                if spellings in queued and event.type == "user/message":
                    queued.discard(spellings)
                elif lines := next(filter(None, map(query.lines_in, spellings)), None):
                    if event.type in ("agent/inbox/spliced", "compaction/summary"):
                        queued.add(spellings)
                    yield from (Match(event.seq, line, backup) for line in lines)
    if is_thorough:
        yield from _matches_in_tail(rows.tail, query)


def _matches_in_tail(tail: bytes, query: _Query) -> list[Match]:
    """A torn tail is no whole row, so it is searched as it is stored."""
    from turnlog.backends.zstd import frames, readahead  # Slow to import, and a store in SQL may never need them.

    if tail.startswith(readahead.MAGIC):
        with suppress(*REFUSALS):
            tail = b"".join(frames.text_of_tail(tail))
    return [Match(None, line) for line in query.lines_in(tail.decode(errors="replace"))] if tail else []
