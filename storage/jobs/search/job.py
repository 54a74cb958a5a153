"""Searching what was said in many sessions. It keeps no index."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from turnlog.backends import Entry
from turnlog.core.erase.prefilter import Prefilter, SpellingsPrefilter
from turnlog.core.fingerprints import WholeRows
from turnlog.core.read import SessionReader
from turnlog.filter import Filter
from turnlog.format.attachments import AttachmentRef, searching
from turnlog.format.errors import REFUSALS, ConfigError
from turnlog.format.header import CURRENT_VERSION
from turnlog.jobs.runner import Job
from turnlog.jobs.search.everything import Searcher
from turnlog.jobs.search.said import texts_of
from turnlog.report import Found, Match, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

_SPECIAL = re.compile(r"[.^$*+?{}\[\]\\|()]")
_LINE_END = re.compile(r"\r?\n|\r\Z")  # A shell takes only the LF off the end of a file's line.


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

    Statuses: `matched`, `no-match`. With `backups`, it takes every string of every log, torn tails, labels and attached
    files: all that `redact` reaches. `most` limits the matches of each session.
    """
    query = _Query(pattern, ignore_case, fixed)
    task = partial(_search, query=query, backups=backups, most=most)
    return Job(store, ids, where, progress, with_subagents=False, only_reads=True).run(task, executor)


class _Query:
    def __init__(self, pattern: str, ignore_case: bool, fixed: bool) -> None:
        try:
            self._regex = re.compile(re.escape(pattern) if fixed else pattern, re.IGNORECASE if ignore_case else 0)
        except (re.error, RecursionError, OverflowError) as error:
            raise ConfigError(f"{pattern!r} is not a regular expression: {error}") from None
        self._fixed = pattern if fixed or not _SPECIAL.search(pattern) else None
        self._has_line_end = bool(_LINE_END.search(self._fixed or ""))
        self.prefilter = None if self._fixed is None else Prefilter(pattern, ignore_case)
        # Base64 has too many spellings of a text whose case is not known.
        self._any_spelling = None if self._fixed is None or ignore_case else SpellingsPrefilter([pattern])

    def lines_in(self, text: str) -> list[str]:
        plain = text.replace("\r\n", "\n")
        if self._has_line_end and (found := self._regex.search(text) or self._regex.search(plain)):
            return [_LINE_END.sub(" ", found[0])]
        return list(filter(self._regex.search, plain.split("\n")))

    def searcher(self) -> Searcher:
        line_ends = (self._fixed or "").count("\n")
        return Searcher(self._regex, self.lines_in, self._any_spelling or (lambda _: True), line_ends)


def _search(sessions: SessionReader, session_id: str, *, query: _Query, backups: bool, most: int | None) -> Found:
    entry = sessions.entry(session_id)
    matches: list[Match] = []
    refusal = None
    for place, found in _searches(sessions, entry, query) if backups else [("", _said(sessions, entry, None, query))]:
        try:
            for match in islice(found, None if most is None else most - len(matches)):
                matches.append(match)  # One by one, so that those before a refusal are kept.
        except REFUSALS as error:
            refusal = refusal or (f"{place} cannot be read: {error.reason}" if place else error.reason)
    logs = [None, *(log.name for log in entry.backups)]
    matches.sort(key=lambda match: (match.seq is None, logs.index(match.backup), match.seq or 0))
    status = "refused" if refusal else "matched" if matches else "no-match"
    return Found(session_id, status, refusal, matches=tuple(matches))


def _searches(sessions: SessionReader, entry: Entry, query: _Query) -> Iterator[tuple[str, Iterator[Match]]]:
    """The parts of a search with `backups`, each with a name for a refusal, which does not stop the others."""
    refs: dict[AttachmentRef, None] = {}
    yield "", _anywhere(sessions, entry, None, query, refs)
    for log in entry.backups:
        yield f"its backup {log.name}", _anywhere(sessions, entry, log.name, query, refs)
    yield "an attachment", query.searcher().beside_logs(sessions.backend, entry, refs)


def _anywhere(
    sessions: SessionReader, entry: Entry, backup: str | None, query: _Query, refs: dict[AttachmentRef, None]
) -> Iterator[Match]:
    """The matches in any string of one log. What was said comes first, and a line of that is not given again."""
    searcher, seen = query.searcher(), set()
    with sessions.backend.read(entry.id, backup=backup) as reader:
        yield from (Match(None, line, backup, "header") for _, line in searcher.rows([reader.header_line]))
        rows = WholeRows(reader)
        stored = searcher.rows(searching(rows, refs))
        if first := next(stored, None):
            is_old, refusal = reader.header.version < CURRENT_VERSION, None
            try:
                for match in _said(sessions, entry, backup, query):
                    seen.add(match.line)
                    yield match
                if is_old:  # Its events have other seqs than its rows, and may lack some of their text.
                    with sessions.open_log(entry, backup, validate=False, with_subagents=False) as log:
                        for seq, line in searcher.rows(event.line for event in log.events()):
                            if line not in seen:
                                seen.add(line)
                                yield Match(seq, line, backup)
            except REFUSALS as error:
                refusal = error
            for seq, line in chain([first], stored):
                if line not in seen:
                    yield Match(None, line, backup, "stored row") if is_old or seq is None else Match(seq, line, backup)
            if refusal:
                raise refusal
    yield from searcher.tail(rows.tail, backup)


def _said(sessions: SessionReader, entry: Entry, backup: str | None, query: _Query) -> Iterator[Match]:
    """The matches in what was said, under the seqs that `show` prints."""
    if prefilter := query.prefilter:
        with sessions.backend.read(entry.id, backup=backup) as reader:
            if not any(map(prefilter.may_match, reader.blocks())):
                return
    # The harness queues a prompt before it sends it, and a compaction's summary is stored twice. Such a match waits
    # for its message, and counts by itself only if none comes.
    waiting: list[tuple[tuple[str, ...], list[Match]]] = []
    refusal = None
    try:
        # Subagents add no text to their parent, and a log that breaks a rule is still worth searching.
        with sessions.open_log(entry, backup, validate=False, with_subagents=False) as log:
            for event in log.events():
                if prefilter and not prefilter.may_match(event.line):
                    continue
                for spellings in texts_of(event):
                    lines = next(filter(None, map(query.lines_in, spellings)), [])
                    matches = [Match(event.seq, line, backup) for line in lines]
                    if matches and event.type in ("agent/inbox/spliced", "compaction/summary"):
                        waiting.append((spellings, matches))
                        continue
                    if event.type == "user/message":
                        waiting = [each for each in waiting if each[0] != spellings]
                    yield from matches
    except REFUSALS as error:
        refusal = error
    yield from (match for _, matches in waiting for match in matches)
    if refusal:
        raise refusal
