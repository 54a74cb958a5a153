"""Repairing one session."""

from turnlog.reading import ChildIds, Logs
from turnlog.repairing import Repair, Request


def repair(logs: Logs, session_id: str, child_ids: ChildIds, request: Request) -> Repair:
    logs.entry(session_id)
    with logs.open(session_id, child_ids) as log:
        log.restoration.check(log.reader.blocks())
    return Repair(session_id, "sound")
