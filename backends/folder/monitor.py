"""Learning which of the watched logs have changed, from the times and sizes of their files."""

import os
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from turnlog.backends.folder.lookup import Lookup
from turnlog.backends.folder.stamps import UNKNOWN, FolderStamp, stamp_of
from turnlog.backends.monitor import PollingMonitor
from turnlog.format.errors import TurnlogError

_INTERVAL_SECONDS = 0.025


class _Place(NamedTuple):
    """Where a session's live log was found, and the stamp that its folder had just before."""

    folder: str = ""
    folder_stamp: FolderStamp = UNKNOWN
    log: str = ""


class FolderMonitor(PollingMonitor):
    """A log's stamp is of its file. It is looked up again when its folder changes, as a newer log may lie beside it."""

    def __init__(self, lookup: Lookup) -> None:
        super().__init__(_INTERVAL_SECONDS)
        self._lookup = lookup
        self._places: dict[str, _Place] = {}

    def stamps(self, ids: Collection[str]) -> Mapping[str, Hashable]:
        if self._places.keys() != ids:
            self._places = {each: self._places.get(each, _Place()) for each in ids}
        return {each: self._stamp(each) for each in ids}

    def _stamp(self, session_id: str) -> Hashable:
        folder, folder_stamp, log = self._places[session_id]
        try:
            if not folder_stamp.proves_unchanged(now := stamp_of(folder)):
                log = self._lookup.stat(session_id).live.location
                self._places[session_id] = _Place(os.path.dirname(log), now, log)
            status = os.stat(log)
        except (OSError, TurnlogError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns
