"""Carries out the repair of one session. New sessions come first and the live log last, so a run can be repeated."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from turnlog.backends import Change, Claim, Entry
from turnlog.core.attachments import hold_references
from turnlog.core.read import SessionReader
from turnlog.core.repair import Repair, Request, private_blocks_note
from turnlog.core.repair.diagnose import Offshoot, Plan, unfinished_change
from turnlog.core.write.publish import inherited_labels, publish
from turnlog.core.write.rewrite import replace_live, require_same_children, rewrite
from turnlog.core.write.staging import stage_current
from turnlog.format.chain import CHAIN
from turnlog.format.errors import SessionExistsError, WriteConflictError, error_context
from turnlog.format.repairs.fault import Fault


def repair(sessions: SessionReader, session_id: str, request: Request) -> Repair:
    """Find the session's faults and, if the request says so, mend them."""
    finished: list[Fault] = []
    if request.apply and (unfinished := sessions.backend.stat(session_id).unfinished):
        sessions.finish_interrupted_change(session_id)
        finished.append(unfinished_change(unfinished))
    plan = Plan(sessions, session_id, request)
    faults = (*finished, *plan.faults)
    notes = (private_blocks_note(plan.private_types),) if plan.private_types else ()
    outcome = partial(Repair, session_id, notes=notes, faults=faults, unknown_types=plan.unknown_types)
    if not faults:
        return outcome("sound")
    if plan.obstacles:
        return _salvage_or_decline(sessions, plan, request)
    if not request.apply:
        return outcome("repairable")
    if plan.merge:
        plan.merge.carry_out()
        rest = repair(sessions, session_id, request)  # The session has other backups now, and so needs a new plan.
        status = "repaired" if rest.status == "sound" else rest.status
        return replace(rest, status=status, faults=(plan.merge.fault, *rest.faults))
    with error_context(session_id, plan.entry.live.location), sessions.backend.claim(session_id) as claim:
        created = _carry_out(sessions, claim, plan)
    return outcome("repaired", created=created)


def _carry_out(sessions: SessionReader, claim: Claim, plan: Plan) -> tuple[str, ...]:
    session_id = plan.entry.id
    entry = sessions.backend.stat(session_id)
    if (entry.live.revision, entry.notes) != (plan.entry.live.revision, plan.entry.notes):
        raise WriteConflictError("it changed while it was being examined. Try again")
    if plan.encoding and sessions.backend.folder:
        sessions.backend.folder.use_encoding(claim, plan.encoding)
    created = _create(sessions, entry, plan.offshoots)
    if plan.notes is not None:
        claim.commit(Change.of(entry, notes=plan.notes))
    if plan.needs_rewriting:
        rewrite(sessions, claim, session_id)
    elif plan.mended:
        mended, original = plan.mended
        staged = stage_current(sessions, claim, mended.header, mended.lines)
        if CHAIN.needs_children(entry.inspection.version):
            require_same_children(sessions, entry, plan.children)
        replace_live(sessions, claim, sessions.backend.stat(session_id), original, staged)
    return created


def _salvage_or_decline(sessions: SessionReader, plan: Plan, request: Request) -> Repair:
    session_id, faults = plan.entry.id, tuple(plan.faults)
    salvages = list(plan.salvages())
    if not (salvages and request.salvage):
        kinds = ", ".join(dict.fromkeys(fault.kind for fault in plan.obstacles))
        reason = f"there is no safe repair for {kinds}"
        return Repair(session_id, "declined", reason, (), faults, (), plan.unknown_types, bool(salvages))
    verb = "is" if request.apply else "would be"
    reason = "; ".join(
        f"its sound beginning {verb} the session {offshoot.header.id!r}. Left behind: {left_behind}"
        for offshoot, left_behind in salvages
    )
    if not request.apply:
        return Repair(session_id, "repairable", reason, faults=faults)
    created = _create(sessions, plan.entry, (offshoot for offshoot, _ in salvages))
    return Repair(session_id, "salvaged", reason, faults=faults, created=created)


def _create(sessions: SessionReader, original: Entry, offshoots: Iterable[Offshoot]) -> tuple[str, ...]:
    """Store the new sessions. Returns the ids of those that an earlier run had not made."""
    created = []
    for offshoot in offshoots:
        header = offshoot.header
        try:
            with (
                error_context(header.id, sessions.backend.location),
                sessions.backend.claim(header.id, creating=header) as claim,
            ):
                hold_references(sessions.backend, header.id, offshoot.lines)
                staged = stage_current(sessions, claim, header, offshoot.lines)
                publish(sessions, claim, staged, labels=inherited_labels(original))
        except SessionExistsError:
            continue
        created.append(header.id)
    return tuple(created)
