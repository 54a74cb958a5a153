"""What `verify` says about whether, and with which options, `repair` can help a session."""

from typing import NamedTuple

from turnlog.core.read import SessionReader
from turnlog.core.repair import Request
from turnlog.core.repair.diagnose import Plan


class Advice(NamedTuple):
    """A note for the user, and the same as the members of a `Verdict`."""

    note: str
    repairable: bool = False
    unknown_types: tuple[str, ...] = ()
    salvageable: bool = False


def advice(sessions: SessionReader, session_id: str, request: Request) -> Advice:
    """Plan a repair, and say what it would come to."""
    plan = Plan(sessions, session_id, request)
    if not plan.obstacles:
        return Advice("`turnlog repair` can bring it back", True, plan.unknown_types)
    if plan.only_needs_types_named:
        note = "`turnlog repair` can bring it back if its unknown types are named with --ignore-type"
        return Advice(note, False, plan.unknown_types)
    kinds = ", ".join(dict.fromkeys(fault.kind for fault in plan.obstacles))
    if any(plan.salvages()):
        note = f"`turnlog repair` has no safe repair for {kinds}, but --salvage can save its beginning"
        return Advice(note, salvageable=True)
    return Advice(f"`turnlog repair` cannot help: it has no safe repair for {kinds}")
