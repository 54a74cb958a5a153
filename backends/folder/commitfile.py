"""The file `turnlog.commit`, which makes several renames in one session folder count as one step.

One of the renames is the *switch*. The harness sees the old live log before it, and the new one after it. The journal
is stored before the first rename, so whoever finds it can tell from the folder's names how far the commit got. Before
the switch the commit is undone, and after it the commit is finished. A reader only computes that result. The next
writer makes the renames.
"""

from collections.abc import Collection

import msgspec

from turnlog.backends.folder import layout

Rename = tuple[str, str]  # The old name and the new one.


class RenameJournal(msgspec.Struct, frozen=True):
    """The renames of one commit, in order. The field names are stored."""

    before: tuple[Rename, ...]
    switch: Rename
    after: tuple[Rename, ...]
    moving: bool = False  # Right after the switch, the folder moves to where the new live log belongs.

    @staticmethod
    def decode(stored: bytes) -> "RenameJournal | None":
        """Parse a journal file. Gives None for one that was cut short, in which case no rename has been made."""
        try:
            journal = msgspec.json.decode(stored, type=RenameJournal)
        except (ValueError, RecursionError):
            return None
        stays_inside = all(layout.is_plain_name(name) for rename in journal.renames for name in rename)
        return journal if stays_inside else None

    @property
    def renames(self) -> tuple[Rename, ...]:
        """All the renames, in order."""
        return (*self.before, self.switch, *self.after)

    def has_switched(self, names: Collection[str]) -> bool:
        """Whether the commit has taken effect in a folder with these names."""
        return _is_done(self.switch, names)

    def outstanding(self, names: Collection[str]) -> list[Rename]:
        """The renames that undo the commit in a folder with these names, or that finish it if it has switched."""
        if self.has_switched(names):
            wanted = [rename for rename in self.after if not _is_done(rename, names)]
        else:
            wanted = [(new, old) for old, new in reversed(self.before) if _is_done((old, new), names)]
        present = set(names)
        renames = []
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


def _is_done(rename: Rename, names: Collection[str]) -> bool:
    source, target = rename
    # These targets may exist before the rename too. Their source is then a name that is used only once.
    if layout.parse_generation(target) or target in layout.METADATA_FILES:
        return source not in names
    return target in names
