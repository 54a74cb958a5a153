"""Which of a store's sessions are the harness's to see. It cannot read an adapter's, and one would fail its search."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress

import turnlog
from turnlog.conversation.mappings import mapping_for
from turnlog.home import Home, replace_file


class Visibility:
    """A session is an adapter's if its first event, `session/` events aside, has a type that belongs to a mapping.

    That takes a read, so the answers are kept in a file of the home. Losing the file costs only time.
    """

    def __init__(self, store: turnlog.Store, home: Home) -> None:
        self._store, self._file = store, home.visibility_file
        self._mutex = threading.Lock()
        self._is_shown: dict[str, bool] = {}  # By `_key`.
        with suppress(OSError, ValueError, TypeError):
            self._is_shown = dict(json.loads(self._file.read_bytes()))

    def shown(self, listing: Sequence[turnlog.SessionInfo]) -> list[turnlog.SessionInfo]:
        """The harness's part of the whole store's listing."""
        with self._mutex:
            before = dict(self._is_shown)
            shown = [info for info in listing if self._judge(info)]
            self._is_shown = {key: self._is_shown[key] for key in map(_key, listing) if key in self._is_shown}
            if self._is_shown != before:
                with suppress(OSError):
                    replace_file(self._file, json.dumps(self._is_shown.copy()))
        return shown

    def stat(self, session_id: str) -> turnlog.SessionInfo:
        """As `Store.stat`, but an adapter's session is not found."""
        info = self._store.stat(session_id)
        if not self._judge(info):
            raise turnlog.SessionNotFoundError("it is an adapter's session", session_id=session_id)
        return info

    def _judge(self, info: turnlog.SessionInfo) -> bool:
        # No adapter names a preset, or has written an old format.
        if info.header is None or info.header.agent_preset or info.stored_version != info.header.version:
            return True
        if (is_shown := self._is_shown.get(_key(info))) is None:
            try:
                types = (event.type for event in self._store.read_raw(info.id))
                first = next((each for each in types if not each.startswith("session/")), None)
            except (turnlog.CorruptLogError, turnlog.UnsupportedFormatError, turnlog.SessionNotFoundError):
                first = None
            if first is None:  # It may yet become either.
                return True
            is_shown = self._is_shown[_key(info)] = mapping_for(first) is None
        return is_shown


def _key(info: turnlog.SessionInfo) -> str:
    """An id may be deleted and used again."""
    return f"{info.header.created_at if info.header else ''} {info.id}"
