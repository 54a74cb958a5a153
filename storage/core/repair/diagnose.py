"""Works out what is wrong with a session, and what a repair would store. It neither writes nor locks."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from turnlog.backends import Entry, Header
from turnlog.backends.records import UNOPENED, Problem
from turnlog.core.fingerprints import WholeRows
from turnlog.core.history.backups import Backups, describe
from turnlog.core.manifest import vanished_live_log
from turnlog.core.read import SessionReader, stored_departures
from turnlog.core.repair import Request
from turnlog.core.repair.copies import plan_merge
from turnlog.core.repair.survey import Survey
from turnlog.core.subagents import offshoot_stem
from turnlog.format.chain import CHAIN
from turnlog.format.errors import REFUSALS, SessionNotFoundError
from turnlog.format.jsontext import quote
from turnlog.format.repairs import mending
from turnlog.format.repairs.fault import UNKNOWN_TYPE, Fault, unaccepted_form
from turnlog.format.repairs.log import Options
from turnlog.format.repairs.mending import Mended
from turnlog.format.repairs.sendable import is_ignored


class Offshoot:
    """A new session for what cannot stay in the repaired one.

    Its id comes from its content, so a run that finds the id taken knows that an earlier run has made it.
    """

    def __init__(self, what: str, mended: Mended) -> None:
        digest = hashlib.sha256(mended.header.to_line())
        for line in mended.lines:
            digest.update(line)
        stem = offshoot_stem(mended.header.id)
        # Only the original is its parent's subagent.
        self.header = replace(
            mended.header, id=f"{stem}-{what}-{digest.hexdigest()[:12]}", origin=None, delegation_depth=0
        )
        self.lines = mended.lines


class Plan:
    """A session's faults, and the logs that would mend them."""

    def __init__(self, sessions: SessionReader, session_id: str, request: Request) -> None:
        self.entry = sessions.backend.stat(session_id)
        self.merge = plan_merge(sessions, self.entry)
        if self.merge:  # The rest of the plan is about the copy that is kept.
            self.entry, sessions = self.merge.kept
        self._sessions = sessions
        self._options = Options(event_types=sessions.event_types, ignore_types=request.ignore_types)
        self.children: Sequence[Entry] = ()
        self.faults: list[Fault] = [self.merge.fault] if self.merge else []
        self.offshoots: list[Offshoot] = []
        # The live log is left alone, or only needs rewriting, or is replaced by what the rules made of it.
        self.needs_rewriting = False
        self.mended: tuple[Mended, WholeRows] | None = None
        self.notes: bytes | None = None  # The session's notes once its changed backups are sessions of their own.
        self.encoding: str | None = None  # The one to store it in, if it is not in its folder's.
        self.private_types: Sequence[str] = ()  # Of the blocks that stay, and that only their plugin can send.
        self._beyond_repair: list[str | None] = []  # The backups, or None for the live log.

        inspection = self.entry.inspection
        if inspection.header is None:
            kind = "foreign-version" if inspection.status == "unsupported" else "bad-header"
            kind = "no-access" if self.entry.live.revision == UNOPENED else kind
            self.faults.append(Fault(kind, None, str(inspection.reason)))
            return
        with suppress(*REFUSALS):  # Damaged bytes are found below.
            if vanished := vanished_live_log(sessions.backend, self.entry):
                self.faults.append(Fault("missing-live-log", None, vanished.reason))
                return
        if self.entry.unfinished:
            self.faults.append(unfinished_change(self.entry.unfinished))
        if listed := request.wrong_encoding.get(session_id):
            self.encoding = listed.folders_encoding
            self.faults.append(self._wrong_encoding(listed.rival_log))
        if self.entry.obstacle and (self.entry.is_movable or not self.encoding):
            self.faults.append(self._misplacement(self.entry.problems[0], inspection.header))
        if self.entry.obstacle or self.encoding or self._needs_the_rules():
            self._mend_live(inspection.header)
        self._rescue_backups()

    @property
    def obstacles(self) -> list[Fault]:
        """The faults that have no safe repair."""
        return [fault for fault in self.faults if fault.action is None]

    @property
    def only_needs_types_named(self) -> bool:
        """Whether `ignore_types` could remove every obstacle."""
        return all(fault.kind == UNKNOWN_TYPE for fault in self.obstacles)

    @property
    def unknown_types(self) -> tuple[str, ...]:
        """The event and block types that it would help to name in `ignore_types`."""
        if not self.only_needs_types_named:
            return ()
        return (*(fault.unknown_type for fault in self.obstacles if fault.unknown_type), *self.private_types)

    def salvages(self) -> Iterator[tuple[Offshoot, str]]:
        """The sound beginning of each log that cannot be mended, and what it leaves behind."""
        for backup in () if self.only_needs_types_named else self._beyond_repair:
            with self._sessions.backend.read(self.entry.id, backup=backup) as reader:
                if found := mending.salvage(reader.header, WholeRows(reader), self._options):
                    source = f" of {f'the backup {backup}' if backup else 'a log'} of {reader.log.size} bytes"
                    yield Offshoot("salvaged", found.beginning), f"{found.left_behind}{source}"

    def _wrong_encoding(self, rival: str | None) -> Fault:
        if rival and self._digest(None) != self._digest(rival):
            advice = "Compare them, and move one out of the sessions folder"
            return Fault("wrong-encoding", None, f"{self.entry.live.name} and {rival} differ. {advice}")
        problem = "it has a log that is not in the folder's encoding, so the harness refuses the whole folder"
        return Fault("wrong-encoding", None, problem, f"store it as {self.encoding}, with the original as a backup")

    def _digest(self, backup: str | None) -> bytes | None:
        """Of a log's text, whatever its encoding. None if it cannot be read."""
        try:
            with self._sessions.backend.read(self.entry.id, backup=backup) as reader:
                digest = hashlib.sha256(reader.header_line)
                for block in reader.blocks():
                    digest.update(block)
        except REFUSALS:
            return None
        return digest.digest()

    def _misplacement(self, problem: Problem, header: Header) -> Fault:
        if problem.kind != "misplaced":
            return Fault("misplaced", None, str(problem))
        if header.id != self.entry.id:
            with suppress(SessionNotFoundError):
                other = self._sessions.backend.stat(header.id).live.location
                advice = "Compare the two, and move one out of the sessions folder"
                return Fault("misplaced", None, f"{problem.finding}, and {other!r} has that id too. {advice}")
        return Fault("misplaced", None, problem.finding, f"put it where its header belongs, as {quote(header.id)}")

    def _needs_the_rules(self) -> bool:
        """The rules hold the whole log in memory. So a log that is sound, or only needs rewriting, is spared them."""
        try:
            with self._sessions.open_log(self.entry, None) as log:
                survey = Survey(log)
        except REFUSALS:
            return True
        self.private_types = survey.private_types
        has_named_blocks = any(is_ignored(name, self._options.ignore_types) for name in survey.private_types)
        if survey.unsendable or has_named_blocks or survey.inbox.fault or survey.lacks_system_head:
            return True
        if not survey.harness_objections():
            return False
        if survey.has_flat_replay_state or survey.stranded_updates:
            return True
        self.needs_rewriting = True
        self.faults += map(unaccepted_form, log.departures)
        self.faults += _torn_tail(log.torn_tail.size if log.torn_tail else 0)
        return False

    def _mend_live(self, header: Header) -> None:
        if CHAIN.needs_children(header.version):
            self.children = self._sessions.children(self.entry)
        options = replace(self._options, children=self._sessions.evidence(self.children))
        with self._sessions.backend.read(self.entry.id) as reader:
            rows = WholeRows(reader)
            mended = mending.mend(reader.header, rows, options)
        self.faults += [*map(unaccepted_form, sorted(set(stored_departures(reader)))), *mended.faults]
        self.faults += _torn_tail(len(rows.tail))
        self.mended, self.private_types = (mended, rows), mended.private_types
        self.offshoots += [Offshoot("branch", fork) for fork in mended.forks]
        if mended.obstacles:
            self._beyond_repair.append(None)

    def _rescue_backups(self) -> None:
        """Plan a new session for each backup that has events which the live log lacks."""
        backups = Backups(self._sessions, self.entry)
        changed = [log for log, kept in backups.records.items() if kept.changed]
        for log in changed:
            with self._sessions.backend.read(self.entry.id, backup=log.name) as reader:
                mended = mending.mend(reader.header, WholeRows(reader), replace(self._options, is_offshoot=True))
            rescued = Offshoot("backup", mended)
            problem = str(describe(log, changed=True).concern)
            self.faults.append(Fault("changed-backup", None, problem, "make it a session of its own"))
            self.faults += [replace(each, problem=f"in {log.name}, {each.problem}") for each in mended.faults]
            self.offshoots += [rescued, *(Offshoot("branch", _fork_of(rescued, fork)) for fork in mended.forks)]
            if mended.obstacles:
                self._beyond_repair.append(log.name)
        if changed:
            # Such a backup no longer leads to the live log, so going back to it still needs force.
            settled = (
                replace(kept, changed=False, rescued=True, lineage=None) if kept.changed else kept
                for kept in backups.manifest.backups
            )
            self.notes = replace(backups.manifest, backups=tuple(settled)).encode()


def unfinished_change(problem: str) -> Fault:
    """The fault for a commit that a crash has interrupted."""
    return Fault("unfinished-change", None, problem, "finish it")


def _fork_of(parent: Offshoot, fork: Mended) -> Mended:
    return replace(fork, header=replace(fork.header, parent_session=parent.header.id))


def _torn_tail(size: int) -> list[Fault]:
    return (
        [Fault("torn-tail", None, f"its last {size} bytes are no whole row", "save them beside the log")]
        if size
        else []
    )
