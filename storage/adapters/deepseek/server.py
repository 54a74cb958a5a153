"""What the plugin can ask of its child process: the harness's session service, on a turnlog store."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import turnlog
from turnlog.adapters.deepseek.pipe import Call, RowBuffer

logger = logging.getLogger(__name__)

Json = dict[str, Any]


class Server:
    """Answers the plugin's requests. The plugin sends the writes of one session one at a time.

    `home` is the sessions folder of the harness's home. It is used only for the attachments that lie beside it.

    The harness judges its own current logs, so it is sent those that our rules refuse too. The exception is a corrupt
    log and a release that `has_our_rules`, which would refuse that log in its own folder.
    """

    def __init__(self, store: turnlog.Store, home: turnlog.Store) -> None:
        self._store = store
        self._home = home
        self._writers: dict[str, turnlog.RawWriter] = {}
        self._operations: dict[str, Callable[..., object]] = {
            "ping": lambda call: None,
            "list": self._list,
            "stat": self._stat,
            "read": self._read,
            "create": self._create,
            "open": self._open,
            "append": self._append,
            "check_lock": self._check_lock,
            "recover": self._recover,
            "close": self._close,
        }

    def answer(self, call: Call) -> object:
        """Run the operation that the request names in `op`, with its other members as arguments."""
        arguments = dict(call.request)
        return self._operations[arguments.pop("op")](call, **arguments)

    def _list(self, call: Call) -> list[Json]:
        return [
            _snapshot(info, info.header) for info in self._store.list() if info.header and info.status != "malformed"
        ]

    def _stat(self, call: Call, session_id: str) -> Json | None:
        try:
            info = self._store.stat(session_id)
        except turnlog.SessionNotFoundError:
            return None
        if info.header is None or info.status == "malformed":
            refusal = turnlog.UnsupportedFormatError if info.status == "unsupported" else turnlog.CorruptLogError
            raise refusal(str(info.reason), session_id=session_id, location=info.location)
        return _snapshot(info, info.header)

    def _read(
        self,
        call: Call,
        session_id: str,
        start: int = 0,
        length: int | None = None,
        unless_revision: str | None = None,
        has_our_rules: bool = False,
    ) -> Json | None:
        """Send events without taking the lock. Gives None if the log is as the plugin has last seen it."""
        info = self._store.stat(session_id)
        if info.revision == unless_revision:
            return None
        rows, last_sent = self._rows_to(call, session_id), None
        try:
            cursor = self._store.cursor(session_id, start)
            for last_sent in islice(cursor.read(), length):
                rows.add(last_sent)
            header, seed_length = cursor.header, cursor.seed_length
        except (turnlog.UnsupportedFormatError, turnlog.CorruptLogError) as refusal:
            if info.header is None or info.stored_version != info.header.version or _stands(refusal, has_our_rules):
                raise
            header, seed_length = info.header, 0
            wanted = range(last_sent.seq + 1 if last_sent else start, sys.maxsize if length is None else start + length)
            for event in self._store.read_raw(session_id):
                if last_sent and event.seq == last_sent.seq and event.line != last_sent.line:
                    raise turnlog.WriteConflictError("the log was replaced", session_id=session_id) from None
                if event.seq in wanted:
                    rows.add(event)
                if _ends_seed(event):
                    seed_length = event.seq
        rows.flush()
        return _opened(header, seed_length, info.revision)

    def _create(self, call: Call, header: Json) -> None:
        self._close(call, header["id"])
        self._writers[header["id"]] = self._store.create_raw(header)

    def _open(self, call: Call, session_id: str, has_our_rules: bool = False) -> Json:
        """Take the lock and send every event. If this fails, the plugin asks for `close`."""
        self._close(call, session_id)
        rows = self._rows_to(call, session_id)
        writer = self._writers[session_id] = self._store.open_raw(session_id, on_event=rows.add, strict=False)
        if writer.refusal and _stands(writer.refusal, has_our_rules):
            raise writer.refusal
        rows.flush()
        return _opened(writer.header, writer.seed_length, self._store.stat(session_id).revision)

    def _append(self, call: Call, session_id: str) -> None:
        writer = self._writer(session_id)
        self._store_attachments(session_id, call.rows)
        writer.append(call.rows)

    def _check_lock(self, call: Call, session_id: str) -> None:
        self._writer(session_id).check_lock()

    def _recover(self, call: Call, header: Json, is_stored: bool, at: int, create: bool) -> None:
        """After any failure: take the lock again, and store those of the rows from seq `at` on that the log lacks.

        The first row is the last one that is known to be stored, so a log that someone else has changed is noticed.
        """
        session_id = header["id"]
        self._close(call, session_id)
        with ExitStack() as on_error:
            writer = on_error.enter_context(self._lock_again(header, is_stored))
            if writer.header.to_dict() != {"delegationDepth": 0, **header}:
                raise turnlog.WriteConflictError("another session has taken its place", session_id=session_id)
            if is_stored or create:
                self._store_attachments(session_id, call.rows)
                writer.resend(call.rows, at)
            on_error.pop_all()
        self._writers[session_id] = writer

    def _close(self, call: Call, session_id: str) -> None:
        if writer := self._writers.pop(session_id, None):
            writer.close()

    def _lock_again(self, header: Json, is_stored: bool) -> turnlog.RawWriter:
        if not is_stored:
            with suppress(turnlog.SessionExistsError):  # The first batch was stored, though no answer said so.
                return self._store.create_raw(header)
        return self._store.open_raw(header["id"], strict=False)

    def _writer(self, session_id: str) -> turnlog.RawWriter:
        if session_id not in self._writers:
            raise turnlog.BackendError("its lock was lost when the Python process ended", session_id=session_id)
        return self._writers[session_id]

    def _rows_to(self, call: Call, session_id: str) -> RowBuffer:
        def send(rows: bytes) -> None:
            # The harness looks for attachments only in its home, and no turn works while an image is missing there.
            faults = self._home.fetch_attachments(session_id, rows, source=self._store, only_missing=True)
            for fault in faults:
                logger.warning("session %r lacks an attachment, so its turns may fail: %s", session_id, fault)
            call.send_rows(rows)

        return RowBuffer(send)

    def _store_attachments(self, session_id: str, rows: bytes) -> None:
        """An attachment that is missing or damaged is no reason to lose the conversation around it."""
        for fault in self._store.fetch_attachments(session_id, rows, source=self._home):
            logger.warning("session %r is stored without an attachment: %s", session_id, fault)


def _ends_seed(event: turnlog.Event) -> bool:
    return event.type == "session/end-seed" and isinstance(data := event.data, dict) and data.get("inherited") is True


def _stands(refusal: turnlog.TurnlogError, has_our_rules: bool) -> bool:
    return has_our_rules and isinstance(refusal, turnlog.CorruptLogError)


def _opened(header: turnlog.Header, seed_length: int, revision: str) -> Json:
    return {"header": header.to_dict(), "inheritedEventCount": seed_length, "revision": revision}


def _snapshot(info: turnlog.SessionInfo, header: turnlog.Header) -> Json:
    status = "current" if info.stored_version == header.version else info.status  # Also with values new to us.
    return {"header": header.to_dict(), "revision": info.revision, "formatStatus": status, "sizeBytes": info.size}
