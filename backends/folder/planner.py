"""Working out the renames that carry out a `Change`.

The harness takes the highest generation name in a folder (`session.v4.jsonl`) for the live log. So the switch is the
rename that changes which file that is, and before the switch only lower generations may be touched. A backup keeps its
generation name where it can. Otherwise it gets a numbered name (`session.v4.jsonl.1.bak`), which the harness ignores.
"""

from collections.abc import Mapping

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.commitfile import Rename, RenameJournal
from turnlog.backends.folder.entries import foreign_folder_hint
from turnlog.backends.folder.forkfile import encode_fork
from turnlog.backends.folder.labelfile import changed_labels
from turnlog.backends.folder.layout import Generation
from turnlog.backends.folder.logfile import LogFile
from turnlog.backends.folder.session_dir import SessionDir
from turnlog.backends.folder.snapshot import DiskSnapshot
from turnlog.backends.records import Change, tail_name
from turnlog.format.errors import BackendError, ConfigError
from turnlog.format.header import Header


class RenamePlanner:
    """Plans one commit. It writes the temporary files that the commit needs, and changes nothing that a reader sees.

    `staged` gives the generation of each staged log by its temporary name.
    """

    def __init__(
        self,
        folder: SessionDir,
        snapshot: DiskSnapshot,
        change: Change,
        staged: Mapping[str, Generation],
        compressed: bool,
    ) -> None:
        self._folder = folder
        self._snapshot = snapshot
        self._change = change
        self._staged = staged
        self._compressed = compressed
        self._before: list[Rename] = []
        self._switch: Rename | None = None
        self._after: list[Rename] = []

        self._old = snapshot.live  # The live log's generation before the commit.
        self._incoming = change.live.name if change.live else None  # The file that becomes the live log.
        source = self._incoming or (self._old.name if self._old else "")
        self._new = self._generation(source)  # The live log's generation after the commit.
        self._header = self._header_of(source)  # Its header then.
        self._home = folder.place  # Where the folder is then.
        if self._incoming and self._new.compressed != compressed:
            raise ConfigError("that backup is not in the folder's encoding, and the harness refuses a folder with both")
        if self._incoming and self._header:
            self._new = Generation(self._header.version, compressed)
            self._home = layout.home_of(self._header)
        self._taken = {self._new.name, source}  # The names that no further backup may get.

    @property
    def makes_new_subagent(self) -> bool:
        """Whether the commit makes the session the subagent of a parent that it did not have before."""
        if not self._incoming or not self._header or self._header.subagent_of is None:
            return False
        old_header = self._header_of(self._old.name) if self._old else None
        return old_header is None or old_header.subagent_of != self._header.subagent_of

    def plan(self) -> RenameJournal | None:
        """The renames, or None if there is nothing to do. Call it once."""
        moving = not self._folder.is_at(self._home)
        if moving and self._header:
            self._prepare_move(self._header)
        second_name, hide_during_switch = self._choose_switch(moving)
        kept = self._plan_existing_backups(hide_during_switch)
        displaced = self._plan_live(self._incoming, second_name, hide_during_switch) if self._incoming else []
        # Of two added logs of one version, the newer gets the generation name.
        added = [self._plan_added_backup(log.name) for log in reversed(self._change.add)]
        self._plan_metadata([*kept, *reversed(added), *displaced])
        self._plan_tails()
        if self._incoming and layout.CHECKPOINT_FILE in self._snapshot.files:
            self._after.append((layout.CHECKPOINT_FILE, self._folder.temporary_name()))
        if self._switch is None and not self._after:
            return None
        switch = self._switch or self._after.pop(0)
        return RenameJournal(tuple(self._before), switch, tuple(self._after), moving)

    def _prepare_move(self, header: Header) -> None:
        if not self._snapshot.is_sessions_own(header.id):
            raise BackendError(
                f"cannot move the session out of {self._folder.path!r}", hint=foreign_folder_hint(header)
            )
        self._folder.prepare_move(header)

    def _choose_switch(self, moving: bool) -> tuple[str | None, bool]:
        """Decide how the old live log gives way to the new one.

        Returns a second name for the old log if it is about to be overwritten, and whether all logs must be hidden
        from the harness for a moment instead.
        """
        if not (self._incoming and self._old):
            return None, False
        if moving and not self._belongs_at_home(self._header_of(self._old.name)):
            # One log in the wrong folder would make the harness refuse the whole root, which is far worse.
            return None, True
        if self._old != self._new:
            return None, False
        if not osfiles.can_replace(self._folder.path_of(self._old.name)):  # On Windows, a reader has it open.
            return None, True
        if self._change.discard_displaced:
            return None, False
        second_name = self._folder.link_temporary(self._old.name)
        return second_name, second_name is None

    def _plan_existing_backups(self, hide_during_switch: bool) -> list[str]:
        """Drop, rename or keep each backup. Returns the names of those that remain."""
        dropped = {log.name for log in self._change.drop}
        kept = []
        for name in self._snapshot.backups():
            if name == self._incoming:
                continue
            generation = layout.parse_generation(name)
            in_the_way = generation is not None and (hide_during_switch or generation.version >= self._new.version)
            if name in dropped:
                target = self._folder.temporary_name()
            elif generation and self._incoming and (in_the_way or not self._may_keep_name(name)):
                target = self._numbered_name(generation)
                kept.append(target)
            else:
                self._taken.add(name)
                kept.append(name)
                continue
            renames = self._before if in_the_way else self._after
            renames.append((name, target))
        return kept

    def _plan_live(self, incoming: str, second_name: str | None, hide_during_switch: bool) -> list[str]:
        """Make `incoming` the live log. Returns the new name of the log that it displaces, if that is kept."""
        arrival = [] if incoming == self._new.name else [(incoming, self._new.name)]
        if self._old is None:
            self._switch = arrival[0]
            return []
        old, discard = self._old.name, self._change.discard_displaced

        if hide_during_switch or self._new.version < self._old.version:
            # The switch is the old log's departure.
            target = self._folder.temporary_name() if discard else self._numbered_name(self._old)
            self._switch = (old, target)
            renames = self._after if hide_during_switch else self._before
            renames.extend(arrival)
            return [] if discard else [target]

        # The switch is the new log's arrival.
        self._switch = arrival[0]
        if discard:
            if old != self._new.name:
                self._after.append((old, self._folder.temporary_name()))
            return []
        self._taken.add(old)
        if second_name is None and self._may_keep_name(old):
            return [old]
        target = self._backup_name(old)
        self._after.append((second_name or old, target))
        return [target]

    def _plan_added_backup(self, name: str) -> str:
        target = self._backup_name(name)
        self._after.append((name, target))
        return target

    def _plan_metadata(self, backups: list[str]) -> None:
        """Write, replace or remove each side file. `backups` are the names after the commit, oldest first."""
        contents = {
            layout.FORK_FILE: encode_fork(self._change.fork),
            layout.NOTES_FILE: self._change.notes,
            layout.BACKUP_ORDER_FILE: _encode_order(backups),
        }
        if self._change.labels:
            contents[layout.LABELS_FILE] = changed_labels(self._snapshot, self._change.labels)
        # A new session's side files come before its log, so that a crash leaves nothing to be finished.
        renames = self._after if self._old else self._before
        for name, content in contents.items():
            if content and content != self._snapshot.metadata(name):
                renames.append((self._folder.write_temporary([content]), name))
            elif not content and name in self._snapshot.files and name in self._snapshot.session_files():
                self._after.append((name, self._folder.temporary_name()))

    def _plan_tails(self) -> None:
        tails = {layout.tail_file(tail_name(tail)): tail for tail in self._change.tails}
        for name in {*map(layout.tail_file, self._change.drop_tails)}.intersection(self._snapshot.files) - tails.keys():
            self._after.append((name, self._folder.temporary_name()))
        for name, tail in tails.items():
            if name not in self._snapshot.files:
                self._after.append((self._folder.write_temporary([tail]), name))

    def _may_keep_name(self, name: str) -> bool:
        """Whether a lower generation can keep its name, under which an older harness takes it for the live log."""
        header, generation = self._header_of(name), self._generation(name)
        if generation.compressed != self._compressed:  # The harness refuses a folder with both encodings.
            return False
        return header is None or (self._belongs_at_home(header) and header.version == generation.version)

    def _backup_name(self, name: str) -> str:
        """The name for a log that becomes a backup: its generation name if that is safe and free, or a numbered one."""
        header = self._header_of(name)
        is_older = header is not None and header.version < self._new.version
        if (
            header
            and is_older
            and self._belongs_at_home(header)
            and self._generation(name).compressed == self._compressed
        ):
            generation_name = Generation(header.version, self._compressed).name
            if generation_name not in self._taken:
                self._taken.add(generation_name)
                return generation_name
        return self._numbered_name(self._generation(name))

    def _numbered_name(self, generation: Generation) -> str:
        name = layout.backup_name(generation, [*self._snapshot.files, *self._taken])
        self._taken.add(name)
        return name

    def _belongs_at_home(self, header: Header | None) -> bool:
        return header is not None and layout.home_of(header) == self._home

    def _generation(self, name: str) -> Generation:
        return self._staged.get(name) or layout.generation_of(name)

    def _header_of(self, name: str) -> Header | None:
        if name not in self._staged:
            return self._snapshot.header_of(name)
        with LogFile(self._folder.path_of(name), self._staged[name]) as file:
            return file.inspect().header


def _encode_order(backups: list[str]) -> bytes:
    """The content of `turnlog.backups`. It is empty if the names alone give the order."""
    names = [name for name in backups if not layout.parse_conflicted_copy(name)]  # Those always come first.
    if not any(map(layout.parse_backup, names)) and names == sorted(names, key=layout.generation_of):
        return b""
    return "".join(f"{name}\n" for name in names).encode()
