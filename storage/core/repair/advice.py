"""What `verify` says about repairing a refused session."""

from turnlog.core.read import ChildIds, SessionReader
from turnlog.core.repair.diagnose import Plan


def advice(sessions: SessionReader, session_id: str, child_ids: ChildIds) -> tuple[bool, str]:
    """Whether `repair` brings the session back without any option, and a note that says what it can do."""
    plan = Plan(sessions, session_id, child_ids)
    if not plan.obstacles:
        return True, "`turnlog repair` can bring it back"
    if plan.only_needs_types_named:
        return False, "`turnlog repair` can bring it back if its unknown types are named with --ignore-type"
    kinds = ", ".join(dict.fromkeys(fault.kind for fault in plan.obstacles))
    if any(plan.salvages()):
        return False, f"`turnlog repair` has no safe repair for {kinds}, but --salvage can save its beginning"
    return False, f"`turnlog repair` cannot help: it has no safe repair for {kinds}"
