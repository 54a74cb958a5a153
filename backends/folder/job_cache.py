"""What a job remembers of where the sessions of a folder are."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.snapshot import SEARCHES
from turnlog.format.errors import BackendError

# The work that a job may spend on each lookup of an id that it has not listed, in folders looked at.
_JOB_SEARCH_BUDGET = 32


class JobCache:
    """Spares a job the search of every project for each of its sessions, which would take quadratic time.

    A session that the job has listed or written is looked for in that place first. An id that the job has not met is
    looked up in a set of all folder names. That set is read anew as often as `_JOB_SEARCH_BUDGET` allows. A store with
    few projects needs no such set, and is simply searched.
    """

    def __init__(
        self, listed_logs: Mapping[str, str], projects: Callable[[], list[str]], folders_in: Callable[[str], list[str]]
    ) -> None:
        self._listed_logs = listed_logs
        self._projects, self._folders_in = projects, folders_in
        self._written: dict[str, Place] = {}
        self._names: set[str] | None = None  # In lower case, since the file system may ignore case.
        self._lookups_left = 0

    def lacks(self, names: list[str]) -> bool:
        """Whether it is known that no project has a folder with one of these names."""
        if self._lookups_left <= 0:
            self._read_names()
        self._lookups_left -= 1
        return self._names is not None and self._names.isdisjoint(map(str.lower, names))

    def record(self, session_id: str, place: Place) -> None:
        self._written[session_id] = place

    def last_place(self, session_id: str) -> Place | None:
        """Where the job has written or listed the session, if it has."""
        if session_id in self._written or session_id not in self._listed_logs:
            return self._written.get(session_id)
        folder = os.path.dirname(self._listed_logs[session_id])
        return os.path.basename(os.path.dirname(folder)), os.path.basename(folder)

    def _read_names(self) -> None:
        projects = self._projects()
        self._names = None
        if len(projects) > _JOB_SEARCH_BUDGET:
            with suppress(BackendError):  # The search meets the same error, and reports it.
                self._names = {name.lower() for project in projects for name in self._folders_in(project)}
        self._lookups_left = max(SEARCHES, (len(projects) + len(self._names or ())) // _JOB_SEARCH_BUDGET)
