"""A commit as a list of renames within one session folder, of which one is the switch.

The harness sees the old live log up to the switch and the new one from then on. The list is stored before the first
rename, so whoever finds it can tell from the folder's names alone which renames to take back or to make up for.
A reader does that in its head, and the next writer on the disk.
"""

from collections.abc import Collection

import msgspec

from turnlog.backends.folder import layout

Rename = tuple[str, str]


class Journal(msgspec.Struct, frozen=True):
    before: tuple[Rename, ...]
    switch: Rename
    after: tuple[Rename, ...]
    moving: bool = False  # Right after the switch, the folder goes to where the new live log belongs.

    @property
    def renames(self) -> tuple[Rename, ...]:
        return (*self.before, self.switch, *self.after)

    def has_switched(self, names: Collection[str]) -> bool:
        return _is_done(self.switch, names)

    def outstanding(self, names: Collection[str]) -> list[Rename]:
        """The renames that take a folder with these names to its old state, or after the switch to its new one."""
        if self.has_switched(names):
            wanted = [rename for rename in self.after if not _is_done(rename, names)]
        else:
            wanted = [(new, old) for old, new in reversed(self.before) if _is_done((old, new), names)]
        present, renames = set(names), []
        for source, target in wanted:
            if source not in present:
                continue
            if target in present and (generation := layout.parse_generation(target)):
                # A harness has written this log since the crash, and it must not be overwritten.
                target = layout.backup_name(generation, [*present, *(name for _, name in wanted)])
            present.remove(source)
            present.add(target)
            renames.append((source, target))
        return renames


def decode_journal(stored: bytes) -> Journal | None:
    """None for one that was cut short: then no rename has been made."""
    try:
        journal = msgspec.json.decode(stored, type=Journal)
    except (ValueError, RecursionError):
        return None
    return journal if all(layout.is_plain_name(name) for rename in journal.renames for name in rename) else None


def _is_done(rename: Rename, names: Collection[str]) -> bool:
    """A name with a meaning may be there before and after. The rename's other name is then used just this once."""
    source, target = rename
    if layout.parse_generation(target) or target in layout.METADATA_FILES:
        return source not in names
    return target in names
