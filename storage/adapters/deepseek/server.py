"""What the plugin can ask of its child process: the harness's session service, on a turnlog store."""

import logging
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import turnlog
from turnlog.adapters.deepseek.pipe import Call, RowBuffer
from turnlog.adapters.deepseek.visibility import Visibility
from turnlog.home import cache_holder

logger = logging.getLogger(__name__)

Json = dict[str, Any]

MACHINE_LABEL = "harness.machine"  # While a harness has a session's lock, the name of its machine.


class Server:
    """Answers the plugin's requests. The plugin sends the writes of one session one at a time.

    `cache` has the attachments of the harness's home, which is the only place where the harness looks for them. It is
    None if the store is the home's own folder.

    The harness judges its own current logs, so it is sent those that our rules refuse too. The exception is a corrupt
    log and a release that `has_our_rules`, which would refuse that log in its own folder.
    """

    def __init__(self, store: turnlog.Store, cache: turnlog.Store | None, visibility: Visibility) -> None:
        self._store = store
        self._cache = cache
        self._visibility = visibility
        self._writers: dict[str, turnlog.RawWriter] = {}
        self._labelled: set[str] = set()  # The sessions that have our `MACHINE_LABEL`.
        self._operations: dict[str, Callable[..., object]] = {
            "ping": lambda call: None,
            "list": self._list,
            "stat": self._stat,
            "read": self._read,
            "create": self._create,
            "open": self._open,
            "append": self._append,
            "check_lock": self._check_lock,
            "unlock": self._unlock,
            "lock_again": self._lock_again,
            "recover": self._recover,
            "close": self._close,
        }

    def answer(self, call: Call) -> object:
        """Run the operation that the request names in `op`, with its other members as arguments."""
        arguments = dict(call.request)
        try:
            return self._operations[arguments.pop("op")](call, **arguments)
        except turnlog.SessionLockedError as error:
            with suppress(turnlog.TurnlogError, KeyError):
                machine = self._store.summary(error.session_id or "").labels[MACHINE_LABEL]
                error.finding = f"a harness on {machine} has it"
                error.hint = "Try again when its turn and its background jobs there have ended"
            raise

    def close(self) -> None:
        """Give up the sessions that a harness has left open by dying."""
        for session_id in list(self._writers):
            self._close(None, session_id)

    def _list(self, call: Call) -> list[Json]:
        shown = self._visibility.shown(self._store.list())
        return [_snapshot(info, info.header) for info in shown if info.header and info.status != "malformed"]

    def _stat(self, call: Call, session_id: str) -> Json | None:
        try:
            info = self._visibility.stat(session_id)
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
        with_attachments: bool = True,
    ) -> Json | None:
        """Send events without taking the lock. Gives None if the log is as the plugin has last seen it."""
        info = self._visibility.stat(session_id)
        if info.revision == unless_revision:
            return None
        rows, last_sent = self._rows_to(call, session_id) if with_attachments else RowBuffer(call.send_rows), None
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
        self._forget(header["id"])
        self._writers[header["id"]] = self._store.create_raw(header)

    def _open(self, call: Call, session_id: str, has_our_rules: bool = False) -> Json:
        """Take the lock and send every event. If this fails, the plugin asks for `close`."""
        self._forget(session_id)
        self._visibility.stat(session_id)
        rows = self._rows_to(call, session_id)
        writer = self._writers[session_id] = self._store.open_raw(session_id, on_event=rows.add, strict=False)
        if writer.refusal and _stands(writer.refusal, has_our_rules):
            raise writer.refusal
        rows.flush()
        self._label(session_id)
        return _opened(writer.header, writer.seed_length, self._store.stat(session_id).revision)

    def _append(self, call: Call, session_id: str) -> None:
        writer = self._writer(session_id)
        self._store_attachments(session_id, call.rows)
        writer.append(call.rows)
        self._label(session_id)

    def _check_lock(self, call: Call, session_id: str) -> None:
        self._writer(session_id).check_lock()

    def _unlock(self, call: Call, session_id: str) -> str:
        """Give up the lock of an idle session, and return the revision at which `lock_again` may go on."""
        writer = self._writer(session_id)
        revision = self._store.stat(session_id).revision
        writer.check_lock()
        self._close(call, session_id)
        return revision

    def _lock_again(self, call: Call, session_id: str, revision: str) -> None:
        """Take the lock of an idle session, unless its log is no longer what the harness has in memory."""
        self._forget(session_id)

        def require_unchanged() -> None:
            if self._store.stat(session_id).revision != revision:
                raise turnlog.WriteConflictError(
                    "it was continued or changed elsewhere while it was idle here",
                    hint="Under the SDK, start the harness again",
                )

        require_unchanged()  # Even if its new writer still has it, so that nobody waits for that one.
        with ExitStack() as on_error:
            writer = on_error.enter_context(self._store.open_raw(session_id, strict=False))
            require_unchanged()
            on_error.pop_all()
        self._writers[session_id] = writer
        self._label(session_id)

    def _recover(self, call: Call, header: Json, is_stored: bool, at: int, create: bool) -> None:
        """After any failure: take the lock again, and store those of the rows from seq `at` on that the log lacks.

        The first row is the last one that is known to be stored, so a log that someone else has changed is noticed.
        """
        session_id = header["id"]
        self._forget(session_id)
        with ExitStack() as on_error:
            writer = on_error.enter_context(self._create_or_open(header, is_stored))
            if writer.header.to_dict() != {"delegationDepth": 0, **header}:
                raise turnlog.WriteConflictError("another session has taken its place", session_id=session_id)
            if is_stored or create:
                self._store_attachments(session_id, call.rows)
                writer.resend(call.rows, at)
            on_error.pop_all()
        self._writers[session_id] = writer
        if is_stored or create:
            self._label(session_id)

    def _close(self, call: Call | None, session_id: str) -> None:
        if session_id in self._labelled:
            with suppress(turnlog.TurnlogError):
                self._store.label(session_id, {MACHINE_LABEL: None})
        self._forget(session_id)

    def _label(self, session_id: str) -> None:
        """The label only improves another harness's refusal, so a store that cannot keep it goes without."""
        if session_id not in self._labelled:
            self._labelled.add(session_id)
            with suppress(turnlog.TurnlogError):
                self._store.label(session_id, {MACHINE_LABEL: socket.gethostname()})

    def _forget(self, session_id: str) -> None:
        self._labelled.discard(session_id)
        if writer := self._writers.pop(session_id, None):
            writer.close()

    def _create_or_open(self, header: Json, is_stored: bool) -> turnlog.RawWriter:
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
            for fault in self._cache_attachments(session_id, rows):
                logger.warning("session %r lacks an attachment, so its turns may fail: %s", session_id, fault)
            call.send_rows(rows)

        return RowBuffer(send)

    def _store_attachments(self, session_id: str, rows: bytes) -> None:
        """An attachment that is missing or damaged is no reason to lose the conversation around it."""
        if self._cache:
            for fault in self._store.fetch_attachments(session_id, rows, source=self._cache):
                logger.warning("session %r is stored without an attachment: %s", session_id, fault)
            self._cache_attachments(session_id, rows)

    def _cache_attachments(self, session_id: str, rows: bytes) -> list[str]:
        """Have the home keep what the rows refer to, for as long as the session exists. No turn works without it."""
        if self._cache is None:
            return []
        return self._cache.fetch_attachments(cache_holder(session_id), rows, source=self._store, only_missing=True)


def _ends_seed(event: turnlog.Event) -> bool:
    return event.type == "session/end-seed" and isinstance(data := event.data, dict) and data.get("inherited") is True


def _stands(refusal: turnlog.TurnlogError, has_our_rules: bool) -> bool:
    return has_our_rules and isinstance(refusal, turnlog.CorruptLogError)


def _opened(header: turnlog.Header, seed_length: int, revision: str) -> Json:
    return {"header": header.to_dict(), "inheritedEventCount": seed_length, "revision": revision}


def _snapshot(info: turnlog.SessionInfo, header: turnlog.Header) -> Json:
    status = "current" if info.stored_version == header.version else info.status  # Also with values new to us.
    return {"header": header.to_dict(), "revision": info.revision, "formatStatus": status, "sizeBytes": info.size}
