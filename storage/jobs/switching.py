"""Moving a harness's sessions between its own folder and a store. `adapters.deepseek` switches the harness itself.

Neither direction brings back a session that was deleted from the store. The home's `Record` tells those from new ones.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic

from turnlog.backends.contract import create_store
from turnlog.core import homes
from turnlog.core.subagents import Relations
from turnlog.format.errors import ConfigError
from turnlog.home import Home, identity
from turnlog.jobs.copy.job import copy
from turnlog.jobs.delete import delete
from turnlog.report import Outcome, Progress, Report
from turnlog.store import Store, open

_LOGS = {"jsonl": "*/*/session*.jsonl", "zstd": "*/*/session*.jsonl.zstd"}  # By the scheme of each encoding.


def require_reachable(store: Store) -> None:
    """Refuse a store that the harness's process could not use."""
    if store._backend.access.is_process_local:
        raise ConfigError("the harness cannot reach a store in this process's memory", location=store.location)


def other_owner(store: Store) -> str | None:
    """The database role that the store belongs to, if that is not the one that has opened it."""
    ask = store._backend.access.other_owner
    return ask() if ask and store.exists() else None


class Upload:
    """Copies the sessions of a home's own folder into a store. The folder is left as it is until `finish`."""

    def __init__(self, home: Home, folder: Path, store: Store) -> None:
        self._home, self._folder, self._store = home, folder, store
        self._settled: list[str] = []  # The sessions that have diverged, and of which the store has both sides.
        self.missing: list[str] = []  # Those that have left the folder since the store got them.

    def run(self, *, keep_both: bool, progress: Progress | None) -> Report:
        """Make the store if need be, and copy what it lacks."""
        home, store = self._home, self._store
        if home.delivered_to(store.location) and not store.exists():  # It is to be made anew, and has deleted nothing.
            home.record(self._folder, {store.location: {}})
        create_store(store._backend)
        with open(home.folder_settings(self._folder)) as source:
            if not source.exists() or identity(source.location) == identity(store.location):
                home.record(self._folder, {})
                return Report([])
            try:
                return self._copy(source, keep_both, self._recording(source, progress))
            finally:  # What has got there may be deleted there before the next try.
                _record_delivered(home, self._folder, source, store)

    def finish(self) -> None:
        """Once the harness has been switched: make the folder the home's backup."""
        set_aside(self._home)
        if self._settled:
            # The backup gets both sides as the store has them, so that deleting either one later reaches it.
            relations = Relations(self._store._backend.list())
            forks = [fork for each in self._settled for fork in relations.forks(each)]
            with open(self._home.folder_settings(self._home.backup)) as backup:
                delete(backup, self._settled)
                copy(self._store, backup, [*self._settled, *forks])
                _record_delivered(self._home, self._folder, backup, self._store)

    def _recording(self, source: Store, progress: Progress | None) -> Progress:
        """Also record what has arrived as the upload goes on, in case it is killed."""
        due = 0.0

        def record(outcome: Outcome, total: int) -> None:
            nonlocal due
            if (began := monotonic()) >= due:
                _record_delivered(self._home, self._folder, source, self._store)
                due = began + 10 * (monotonic() - began)  # It lists both sides, so it gets a tenth of the time.
            if progress:
                progress(outcome, total)

        return record

    def _copy(self, source: Store, keep_both: bool, progress: Progress | None) -> Report:
        store = self._store
        delivered, in_store = self._home.delivered_to(store.location), _created(store)
        self.missing = sorted((delivered.keys() & in_store.keys()) - _created(source).keys())
        deleted = _deleted_from_store(source, delivered, in_store)
        outcomes = {each.id: each for each in copy(source, store, exclude=deleted, progress=progress)}
        outcomes |= {each: Outcome(each, "excluded", "it was deleted from the store") for each in deleted}
        if diverged := [each.id for each in outcomes.values() if each.status == "diverged"]:
            # Without `keep_both`, a session passes if the store has this side as a fork already.
            again = copy(source, store, diverged, keep_both=True, exclude=deleted, dry_run=not keep_both)
            settled = [each for each in diverged if keep_both or again[each].status in ("unchanged", "ahead")]
            outcomes |= {each: again[each] for each in settled}
            self._settled = settled if Report(outcomes.values()).ok else []
        return Report(outcomes.values())


def bring_over(home: Home, folder: Path, store: Store | None = None) -> None:
    """Give a home that version 0.2.0 connected its record. That version copied the usual folder, and no other.

    Give the `store` if the home stays connected to it.
    """
    if home.record_file.exists():
        return
    if store and not home.uses_own_folder:
        homes.hold_cached_files(home, store._backend)
    location = home.read_connection().location
    with open(home.folder_settings(home.usual_folder)) as usual:
        home.record(folder, {location: _created(usual)})
    if identity(location) not in (identity(str(folder)), identity(str(home.usual_folder))):
        _move(home, home.usual_folder, folder)


def set_aside(home: Home) -> None:
    """Move a connected home's folder out of the way. If it cannot be moved, it serves as the backup where it is."""
    if home.uses_own_folder:
        return
    if home.set_aside.exists():
        _move(home, home.folder, home.set_aside)
    elif _has_files(home.folder):
        with suppress(OSError):
            home.folder.rename(home.set_aside)


def download(
    home: Home, store: Store, scheme: str, *, exclude: Iterable[str], keep_both: bool, progress: Progress | None
) -> tuple[Report, list[str]]:
    """Bring the home's backup up to date with the store. `scheme` is the encoding for a backup that has no logs.

    Also returns the sessions that have left the backup for `deleted_folder`, since the store has deleted them.
    """
    if home.uses_own_folder:
        return Report([]), []
    with open(home.folder_settings(home.backup, _encoding(home.backup) or scheme)) as backup:
        delivered, in_store = home.delivered_to(store.location), _created(store)
        if deleted := _deleted_from_store(backup, delivered, in_store):
            # The store may have lost them by accident, so only the user destroys the last copy.
            with open(home.deleted_folder) as kept:
                moved = copy(backup, kept, deleted, keep_both=True)
            # One that lacks an attachment has been copied with all that it has.
            is_copied = {each.id: each.ok or each.status == "incomplete" for each in moved}
            family = Relations(backup._backend.list()).with_descendants
            deleted = [each for each in deleted if all(map(is_copied.get, family([each])))]
            delete(backup, deleted)
        home.record(home.folder, {store.location: delivered | in_store})  # Beforehand, in case the copy is killed.
        report = copy(store, backup, exclude=exclude, keep_both=keep_both, progress=progress)
        _record_delivered(home, home.folder, backup, store)
    return Report(each for each in report if each.status != "excluded"), deleted


def give_back(home: Home, folder: Path, scheme: str | None) -> None:
    """Make the home's backup its sessions folder again, in the encoding of `scheme` if the harness demands one."""
    if scheme and home.backup == folder and _encoding(folder) not in (None, scheme):
        folder.rename(home.set_aside)
    _move(home, home.backup, folder, scheme)
    home.record(folder, {})
    homes.release_cached_files(home)


def _move(home: Home, source: Path, target: Path, scheme: str | None = None) -> None:
    """Move the sessions of one of a home's folders into another. Their attachments are the home's, and stay."""
    if source == target or not _has_files(source):
        return
    if not _has_files(target) and (scheme is None or _encoding(source) in (None, scheme)):
        with suppress(OSError):  # Such as another disk, or a mount point.
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            return
    with open(home.folder_settings(source)) as old, open(home.folder_settings(target, scheme or "file")) as new:
        for outcome in copy(old, new, keep_both=True):
            if not outcome.ok and outcome.status != "incomplete":
                raise ConfigError(
                    f"it cannot be moved from {source} to {target}: {outcome.reason}",
                    hint="Repair or delete it there, and try again",
                    session_id=outcome.id,
                )
        folders = [Path(info.location).parent for info in old.list()]
    for folder in folders:
        shutil.rmtree(folder)
    for folder in (*{each.parent for each in folders}, source):
        with suppress(OSError):  # It has files that are no session's.
            folder.rmdir()


def _record_delivered(home: Home, folder: Path, sessions: Store, store: Store) -> None:
    """Remember which of the folder's `sessions` the store has had."""
    earlier, now = home.delivered_to(store.location), _created(store)
    had = {each: time for each, time in _created(sessions).items() if time in (earlier.get(each), now.get(each))}
    home.record(folder, {store.location: had})


def _deleted_from_store(folder: Store, delivered: Mapping[str, int], in_store: Mapping[str, int]) -> list[str]:
    """The folder's sessions that the store has had and no longer has, and their subagents. An id may be used again."""
    gone = [each for each, time in _created(folder).items() if delivered.get(each) == time != in_store.get(each)]
    family = Relations(folder._backend.list()).with_descendants(gone) if gone else ()
    return [each for each in family if each in gone or each not in in_store]


def _created(store: Store) -> dict[str, int]:
    """When each session was created, by id."""
    return {info.id: info.header.created_at for info in (store.list() if store.exists() else ()) if info.header}


def _has_files(folder: Path) -> bool:
    return folder.is_dir() and bool(os.listdir(folder))


def _encoding(folder: Path) -> str | None:
    return next((scheme for scheme, pattern in _LOGS.items() if any(folder.glob(pattern))), None)
