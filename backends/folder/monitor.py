"""Learning which of the watched logs have changed, from the times and sizes of their files."""

import os
from collections.abc import Collection, Hashable, Mapping

from turnlog.backends.folder.lookup import Lookup
from turnlog.backends.monitor import PollingMonitor
from turnlog.format.errors import TurnlogError

_INTERVAL_SECONDS = 0.025


class FolderMonitor(PollingMonitor):
    """A log's stamp is of its file, and of its folder, where a new log may appear beside it."""

    def __init__(self, lookup: Lookup) -> None:
        super().__init__(_INTERVAL_SECONDS)
        self._lookup = lookup
        self._paths: dict[str, tuple[str, str]] = {}  # By id: the live log and its folder.

    def stamps(self, ids: Collection[str]) -> Mapping[str, Hashable]:
        if self._paths.keys() != ids:
            self._paths = {each: self._paths.get(each, ("", "")) for each in ids}
        return {each: self._stamp(each) for each in ids}

    def _stamp(self, session_id: str) -> Hashable:
        log, folder = self._paths[session_id]
        try:
            status = os.stat(log)
            return status.st_ino, status.st_size, status.st_mtime_ns, os.stat(folder).st_mtime_ns
        except OSError:  # It is new here, or has moved or gone.
            try:
                log = self._lookup.stat(session_id).live.location
            except TurnlogError:
                return None
            self._paths[session_id] = log, os.path.dirname(log)
            return log
