"""Changing the payloads of stored events for good, as an adapter does to prune what it no longer needs."""

from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from typing import Any

from msgspec.structs import replace

from turnlog.core.attachments import hold_references
from turnlog.core.erase.files import OldFiles
from turnlog.core.erase.replace import commit, stage_changed
from turnlog.core.history.backups import Backups, irreplaceable
from turnlog.core.read import SessionReader
from turnlog.core.write import rewrite as upgrading
from turnlog.format import jsontext
from turnlog.format.current import is_plain_json
from turnlog.format.errors import REFUSALS, InvalidEventError, WriteConflictError, error_context
from turnlog.format.event import Event

# Gives an event's new payload, or None to leave the event as it is.
NewData = Callable[[Event], Any]


def rewrite_session(sessions: SessionReader, session_id: str, new_data: NewData, at: int | None) -> int:
    """See `turnlog.rewrite_events`."""
    backend, changed, length = sessions.backend, 0, 0

    def transform(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
        nonlocal changed, length
        rest = iter(blocks)
        yield (header_line := next(rest)), header_line
        for line in (line for block in rest for line in BytesIO(block)):
            row, length = jsontext.loads(line), length + 1
            data = new_data(Event(row["type"], row["seq"], row["time"], line))
            if data is not None and not is_plain_json(data):
                raise InvalidEventError(f"the new data for seq {row['seq']} is not plain JSON, so nothing was changed")
            if data is None or jsontext.equal(data, row["data"]):
                yield line, line
                continue
            changed += 1
            new = jsontext.dumps(row | {"data": data}) + b"\n"
            if missing := hold_references(backend, session_id, [new]):
                raise InvalidEventError(f"the new data for seq {row['seq']} refers to {missing[0]}, which is missing")
            yield line, new

    sessions.entry(session_id)  # A foreign log is refused before even a lock is left beside it.
    with error_context(session_id, backend.location), backend.claim(session_id) as claim:
        if sessions.check(session_id).needs_rewriting:
            upgrading.rewrite(sessions, claim, session_id)
        entry = sessions.entry(session_id)
        try:
            new = stage_changed(sessions, claim, entry, entry.live, transform, check=True)
        except REFUSALS as error:
            raise InvalidEventError(f"the new data breaks a rule, so nothing was changed: {error.finding}") from None
        if at not in (None, length):
            raise WriteConflictError(f"it has {length} events, not {at}", hint="Read the new events, and try again")
        if changed:
            backups = Backups(sessions, entry)
            live = backups.manifest.live
            if backups.unreadable or irreplaceable(sessions, entry, backups.records, live.lineage if live else None):
                raise WriteConflictError(
                    "a backup has events that the live log lacks, and would keep the old data",
                    hint="Free it with `turnlog rm --backups --name`",
                )
            manifest = replace(backups.manifest, backups=(), live=None, erased=backups.manifest.erased.after_rewrite())
            cleanup = OldFiles(backend)
            cleanup.hold_all(entry)
            commit(sessions, claim, entry, manifest, {entry.live: new}, drop=entry.backups, drop_tails=entry.tails)
            cleanup.include_unused(session_id)
            cleanup.finish()
    return changed
