"""What the harness's homes on this machine keep of a store's sessions: copies that were set aside, and caches.

Whatever destroys sessions or text calls `clear_caches`, and then does the same again in each of the `copies`.
"""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import closing, suppress

from turnlog.backends import Backend, Hold, WritableAttachments, open_backend, osfiles
from turnlog.backends.folder.home import cached_projections, home_of, remove_projection_cache
from turnlog.config import Settings, resolve
from turnlog.core.attachments import Cleanup, references_of
from turnlog.core.attachments.content import pending_holder
from turnlog.core.view import unscoped
from turnlog.format.errors import REFUSALS, ConfigError, SessionNotFoundError
from turnlog.home import Home, cache_holder, identity

logger = logging.getLogger(__name__)


class Homes:
    """The homes whose live store is this one, among the default home and the one through which it was opened."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend, self._event_types = unscoped(backend), settings.event_types
        around = home_of(backend.location) if self._backend.folder else None
        candidates = {home.path.resolve(): home for home in map(Home, (None, settings.home, around))}
        self._homes = [home for home in candidates.values() if _live_store(home) == identity(backend.location)]
        # A sessions folder sees to the caches of its own home.
        self._connected = [home for home in self._homes if home.is_connected and not home.uses_own_folder]

    @property
    def copies(self) -> list[Settings]:
        """The folders in which they have sessions that the harness does not use."""
        tables = [{"url": f"file://{home.deleted_folder}"} for home in self._homes if home.deleted_folder.is_dir()]
        for home in self._connected:
            tables += [home.folder_settings(folder) for folder in (home.set_aside, home.folder) if folder.is_dir()]
        return [resolve(table | {"event_types": self._event_types}) for table in tables]

    def clear_caches(self, changed: Iterable[str] = ()) -> str | None:
        """Destroy what is cached for sessions that the store lacks, and what is out of date for the `changed` ones.

        If attachments had to be kept, return the reason.
        """
        changed = list(changed)
        obstacles = [_clear_caches(home, self._backend, changed) for home in self._connected]
        return next(filter(None, obstacles), None)


def is_set_aside(settings: Settings) -> bool:
    """Whether the store is a home's backup, whose attachments are also held by sessions that it lacks."""
    return "home" in settings.options and Home(settings.options["home"]).is_connected


def _clear_caches(home: Home, store: Backend, changed: Iterable[str]) -> str | None:
    began = time.time()
    ids = {entry.id for entry in store.list()}
    changed = ids.intersection(changed)
    with osfiles.os_errors("clear the harness's cache"):
        for session_id in cached_projections(str(home.path)) - (ids - changed):
            remove_projection_cache(str(home.path), session_id)
    with closing(_CachedFiles(home)) as files:
        files.end_holds_except(ids, began)
        for session_id in changed:
            files.renew_holds(store, session_id)
        return files.finish()


def hold_cached_files(home: Home, store: Backend) -> None:
    """Record which sessions need the attachments that the home has, which version 0.2.0 did not do."""
    with closing(_CachedFiles(home)) as files:
        for entry in () if files.attachments.is_empty() else store.list():
            files.hold(store, entry.id)


def release_cached_files(home: Home) -> None:
    """Destroy the attachments that only sessions of the store needed, once the home has left the store."""
    with closing(_CachedFiles(home)) as files:
        files.end_holds_except((), time.time())
        files.finish()


class _CachedFiles(Cleanup):
    """A home's attachments. The sessions of its store hold those that the harness has used, under `cache_holder`."""

    def __init__(self, home: Home) -> None:
        table = home.folder_settings(home.backup)
        super().__init__(open_backend(table["url"], table["options"]))
        assert isinstance(self._backend.attachments, WritableAttachments)
        self.attachments = self._backend.attachments

    def hold(self, store: Backend, session_id: str) -> bool:
        """Hold what the session's live log refers to. False if that cannot be read."""
        with suppress(SessionNotFoundError, *REFUSALS):
            entry = store.stat(session_id)
            refs = set(references_of(store, entry, [entry.live]))
            stored = self.attachments.stored(refs)
            if cached := [ref for ref in refs if ref.digest in stored]:
                self.attachments.hold(cache_holder(session_id), cached)
            return True
        return False

    def renew_holds(self, store: Backend, session_id: str) -> None:
        if (holds := self.attachments.holds(cache_holder(session_id))) and self.hold(store, session_id):
            self._end(holds)

    def end_holds_except(self, ids: Iterable[str], before: float) -> None:
        own = [entry.id for entry in self._backend.list()] if self._backend.exists() else []
        self._end(self.attachments.abandoned({*own, *map(pending_holder, own), *map(cache_holder, ids)}, before))

    def close(self) -> None:
        self._backend.close()

    def _end(self, holds: Iterable[Hold]) -> None:
        self._holds += holds


def _live_store(home: Home) -> str | None:
    try:
        if home.is_connected:
            return identity(home.read_connection().location)
        return identity(str(home.folder)) if os.path.isdir(home.deleted_folder) else None
    except ConfigError as error:  # The store may have nothing to do with this home.
        logger.warning("whatever the harness's home keeps of these sessions stays: %s", error)
        return None
