"""From a `Change` to the renames that make it.

The harness takes the highest generation name in a folder for the live log. So the switch is the rename that changes
which file that is, and before it only lower generations may be touched.
"""

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.contents import Contents, encode_fork
from turnlog.backends.folder.journal import Journal, Rename
from turnlog.backends.folder.layout import Generation
from turnlog.backends.folder.locked import LockedFolder
from turnlog.backends.folder.logfile import LogFile
from turnlog.backends.records import Change, tail_name
from turnlog.format.errors import ConfigError
from turnlog.format.header import Header


class Plan:
    """Leaves temporary files in the folder, and changes nothing else. `staged` has each staged log's generation."""

    def __init__(
        self, folder: LockedFolder, contents: Contents, change: Change, staged: dict[str, Generation], compressed: bool
    ) -> None:
        self._folder, self._contents, self._change = folder, contents, change
        self._staged, self._compressed = staged, compressed
        self._before: list[Rename] = []
        self._switch: Rename | None = None
        self._after: list[Rename] = []
        self._old = contents.live
        self._incoming = change.live.name if change.live else None

        source = self._incoming or (self._old.name if self._old else "")
        self._new = self._generation(source)
        self._header = self._header_of(source)
        if self._incoming and self._new.compressed != compressed:
            raise ConfigError("that backup is not in the folder's encoding, and the harness refuses a folder with both")
        if self._incoming and self._header:
            self._new = Generation(self._header.version, compressed)
        self._home = layout.home_of(self._header) if self._incoming and self._header else folder.place
        self._taken = {self._new.name, source}  # Names that are no backup's to take.

    def journal(self) -> Journal | None:
        """None if there is nothing to do."""
        moving = not osfiles.same(self._folder.path, self._folder.root, *self._home)
        if moving and self._header:
            self._folder.prepare_move(self._header)
        second_name, by_way_of_nothing = self._route(moving)
        backups = self._keep_backups(by_way_of_nothing)
        displaced = self._replace_live(self._incoming, second_name, by_way_of_nothing) if self._incoming else []
        # Of two logs of one version, the newer has the first claim to its generation name.
        added = [self._add_backup(log.name) for log in reversed(self._change.add)]
        self._set_metadata([*backups, *reversed(added), *displaced])
        if self._switch is None and not self._after:
            return None
        switch = self._switch or self._after.pop(0)
        return Journal(tuple(self._before), switch, tuple(self._after), moving)

    def _route(self, moving: bool) -> tuple[str | None, bool]:
        """A second name for a live log that is about to be overwritten, and whether instead the harness must find no
        log for a moment. One log in the wrong folder would make it refuse the whole root, which is far worse."""
        if not (self._incoming and self._old):
            return None, False
        if moving and not self._belongs(self._header_of(self._old.name)):
            return None, True
        if self._old.version != self._new.version or self._change.discard_displaced:
            return None, False
        second_name = self._folder.link(self._old.name)
        return second_name, second_name is None

    def _keep_backups(self, by_way_of_nothing: bool) -> list[str]:
        dropped = {log.name for log in self._change.drop}
        kept = []
        for name in self._contents.backups():
            if name == self._incoming:
                continue
            generation = layout.parse_generation(name)
            in_the_way = generation is not None and (by_way_of_nothing or generation.version >= self._new.version)
            if name in dropped:
                target = self._folder.reserve()
            elif generation and self._incoming and (in_the_way or not self._may_stay(name)):
                kept.append(target := self._ignored_name(generation))
            else:
                kept.append(target := name)
                self._taken.add(name)
            if target != name:
                (self._before if in_the_way else self._after).append((name, target))
        return kept

    def _replace_live(self, incoming: str, second_name: str | None, by_way_of_nothing: bool) -> list[str]:
        """Returns the displaced log's new name, if it is kept."""
        arrival = [] if incoming == self._new.name else [(incoming, self._new.name)]
        if self._old is None:
            self._switch = arrival[0]
            return []
        old, discard = self._old.name, self._change.discard_displaced
        if by_way_of_nothing or self._new.version < self._old.version:
            target = self._folder.reserve() if discard else self._ignored_name(self._old)
            self._switch = (old, target)
            (self._after if by_way_of_nothing else self._before).extend(arrival)
            return [] if discard else [target]

        self._switch = arrival[0]
        if discard:
            if old != self._new.name:
                self._after.append((old, self._folder.reserve()))
            return []
        self._taken.add(old)
        if second_name is None and self._may_stay(old):
            return [old]
        target = self._backup_name(old)
        self._after.append((second_name or old, target))
        return [target]

    def _add_backup(self, name: str) -> str:
        target = self._backup_name(name)
        self._after.append((name, target))
        return target

    def _set_metadata(self, backups: list[str]) -> None:
        # Generation names alone are in order by themselves.
        is_in_order = not any(map(layout.parse_backup, backups)) and backups == sorted(
            backups, key=layout.generation_of
        )
        for name, content in (
            (layout.FORK_FILE, encode_fork(self._change.fork)),
            (layout.NOTES_FILE, self._change.notes),
            (layout.BACKUP_ORDER_FILE, b"" if is_in_order else "".join(f"{name}\n" for name in backups).encode()),
        ):
            if content and content != self._contents.metadata(name):
                self._after.append((self._folder.put([content]), name))
            elif not content and name in self._contents.files:
                self._after.append((name, self._folder.reserve()))
        for name, tail in {layout.tail_file(tail_name(tail)): tail for tail in self._change.tails}.items():
            if name not in self._contents.files:
                self._after.append((self._folder.put([tail]), name))

    def _may_stay(self, name: str) -> bool:
        """Whether a lower generation can keep its name: an older harness would take it for the live log."""
        header = self._header_of(name)
        return header is None or (self._belongs(header) and header.version == self._generation(name).version)

    def _backup_name(self, name: str) -> str:
        header = self._header_of(name)
        if header and header.version < self._new.version and self._belongs(header):
            own = Generation(header.version, self._compressed).name
            if own not in self._taken:
                self._taken.add(own)
                return own
        return self._ignored_name(self._generation(name))

    def _ignored_name(self, generation: Generation) -> str:
        name = layout.backup_name(generation, [*self._contents.files, *self._taken])
        self._taken.add(name)
        return name

    def _belongs(self, header: Header | None) -> bool:
        return header is not None and layout.home_of(header) == self._home

    def _generation(self, name: str) -> Generation:
        return self._staged.get(name) or layout.generation_of(name)

    def _header_of(self, name: str) -> Header | None:
        if name not in self._staged:
            return self._contents.describe(name)[1].header
        with LogFile(self._folder.path_of(name), self._staged[name]) as file:
            return file.inspect().header
