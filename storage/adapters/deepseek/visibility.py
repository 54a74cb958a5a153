"""Which of a store's sessions are the harness's to see. It cannot read an adapter's, and one would fail its search."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import turnlog
from turnlog.conversation.mappings import mapping_for
from turnlog.home import Home, replace_file

_READERS = 8  # Over a network, the reads mostly wait.


class Visibility:
    """A session is an adapter's if its first event, `session/` events aside, has a type that belongs to a mapping.

    That takes a read, so the answers are kept in a file of the home. Losing the file costs only time.
    """

    def __init__(self, store: turnlog.Store, home: Home) -> None:
        self._store, self._file = store, home.visibility_file
        self._mutex = threading.Lock()
        self._saved: dict[str, bool] = {}
        with suppress(OSError, ValueError, TypeError):
            self._saved = dict(json.loads(self._file.read_bytes()))
        self._is_shown = dict(self._saved)  # By `_key`.

    def shown(self, listing: Sequence[turnlog.SessionInfo]) -> list[turnlog.SessionInfo]:
        """The harness's part of the whole store's listing."""
        with self._mutex:
            unknown = [info for info in listing if _may_be_an_adapters(info) and _key(info) not in self._is_shown]
            with ThreadPoolExecutor(_READERS) as pool:
                list(pool.map(self._find_out, unknown))
            shown = [info for info in listing if self._is_shown.get(_key(info), True)]
            known = {key: self._is_shown[key] for key in map(_key, listing) if key in self._is_shown}
            if known != self._saved:
                with suppress(OSError):
                    replace_file(self._file, json.dumps(known))
                    self._saved = known
        return shown

    def stat(self, session_id: str) -> turnlog.SessionInfo:
        """As `Store.stat`, but an adapter's session is not found."""
        info = self._store.stat(session_id)
        if _may_be_an_adapters(info) and _key(info) not in self._is_shown:
            self._find_out(info)
        if not self._is_shown.get(_key(info), True):
            raise turnlog.SessionNotFoundError("it is an adapter's session", session_id=session_id)
        return info

    def _find_out(self, info: turnlog.SessionInfo) -> None:
        """A session that has no such event yet may still become either."""
        with suppress(turnlog.CorruptLogError, turnlog.UnsupportedFormatError, turnlog.SessionNotFoundError):
            types = (event.type for event in self._store.read_raw(info.id))
            if first := next((each for each in types if not each.startswith("session/")), None):
                self._is_shown[_key(info)] = mapping_for(first) is None


def _may_be_an_adapters(info: turnlog.SessionInfo) -> bool:
    """No adapter names a preset, or has written an old format."""
    return info.header is not None and not info.header.agent_preset and info.stored_version == info.header.version


def _key(info: turnlog.SessionInfo) -> str:
    """An id may be deleted and used again."""
    return f"{info.header.created_at if info.header else ''} {info.id}"
