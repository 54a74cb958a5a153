"""The steps that replace and destroy a session's logs and saved tails, inside a claim's transaction."""

from collections.abc import Iterable

from turnlog.backends.records import Change, resolve, tail_name
from turnlog.backends.sql import statements
from turnlog.backends.sql.blocks import Position
from turnlog.backends.sql.database import Connection


def switch_logs(connection: Connection, key: str, change: Change) -> tuple[set[int], list[int]]:
    """Give each log its new state. Returns the ids of those that were kept and of those that were destroyed."""
    rows = connection.rows(statements.LOCK_LOGS, key=key)
    old_live, old_backups, staged = (
        [Position(*row[:3]) for row in rows if row[3] == state] for state in ("live", "backup", "staged")
    )
    live, backups = resolve(change, next(iter(old_live), None), old_backups, staged)
    for displaced in set(old_live) - {live}:
        connection.execute(statements.FORGET_LAST_ACTIVE, log=displaced.log_id)
        connection.execute(statements.DELETE_CHECKPOINT, log=displaced.log_id)
    destroyed = [log.log_id for log in {*old_live, *old_backups} - {live, *backups}]
    destroy_logs(connection, destroyed)
    last_place = max((row[4] for row in rows), default=0)
    for place, log in enumerate((log for log in backups if log not in old_backups), last_place + 1):
        connection.execute(statements.SET_STATE, log=log.log_id, new_state="backup", place=place)
    if change.live:
        connection.execute(statements.SET_STATE, log=live.log_id, new_state="live", place=None)
    return {log.log_id for log in (live, *backups)}, destroyed


def store_tails(connection: Connection, key: str, change: Change) -> None:
    if not (change.tails or change.drop_tails):
        return
    tails = {tail_name(tail): tail for tail in change.tails}
    saved = {name for (name,) in connection.rows(statements.TAIL_NAMES, key=key)}
    if saved.intersection(change.drop_tails):  # A session's tails are erased together, so the others are put back.
        for name in saved.difference(change.drop_tails):
            tails[name] = connection.rows(statements.TAIL, key=key, tail=name)[0][0]
        connection.destroy_tails(key)
        saved.clear()
    for name in tails.keys() - saved:
        connection.execute(statements.ADD_TAIL, session_key=key, name=name, data=tails[name])


def destroy_logs(connection: Connection, log_ids: Iterable[int]) -> None:
    for log_id in log_ids:
        connection.destroy_blocks(log_id)
        for statement in (statements.DELETE_CHECKPOINT, statements.DELETE_HEADER, statements.DELETE_LOG):
            connection.execute(statement, log=log_id)
