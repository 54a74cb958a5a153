"""Applying a `Filter` to the sessions of a store."""

from datetime import timedelta

from turnlog.backends import ActivityQuery, Backend, Entry
from turnlog.backends.records import UNOPENED
from turnlog.conversation.batch import now
from turnlog.core.age import last_active
from turnlog.core.labels import check_labels
from turnlog.filter import Filter
from turnlog.format.errors import ConfigError


class Selection:
    """A filter whose ages have been turned into times, so that it means the same for as long as a job runs."""

    def __init__(self, where: Filter) -> None:
        if not isinstance(where, Filter):
            raise ConfigError(f"where takes a turnlog.Filter, not a {type(where).__name__}")
        if not isinstance(where.project, str | None):
            raise ConfigError(f"a filter's project is a path as text, not {where.project!r}")
        for age in (where.newer_than, where.older_than):
            if not isinstance(age, timedelta | None):
                raise ConfigError(f"an age in a filter is a timedelta, not {age!r}")
        check_labels(where.labels)
        start = now()
        self.query = ActivityQuery(
            labels=where.labels,
            project=where.project,
            subagents=where.subagents,
            earliest=None if where.newer_than is None else start - where.newer_than // timedelta(milliseconds=1),
            latest=None if where.older_than is None else start - where.older_than // timedelta(milliseconds=1),
        )

    @property
    def is_by_age(self) -> bool:
        return self.query.earliest is not None or self.query.latest is not None

    def admits(self, backend: Backend, entry: Entry) -> bool | None:
        """Whether the filter takes the session. None if that depends on what cannot be read."""
        verdict = self.admits_entry(entry)
        if not verdict or not self.is_by_age:
            return verdict
        active = last_active(backend, entry)
        return None if active is None else self.admits_time(active)

    def admits_entry(self, entry: Entry) -> bool | None:
        """The same for the conditions that need no event: labels, project and being a subagent."""
        header, project = entry.inspection.header, self.query.project
        if not self.query.labels.items() <= entry.labels.items():
            return None if entry.live.revision == UNOPENED else False
        if not self.query.subagents and header and header.subagent_of is not None:
            return False
        if project is None:
            return True
        if header is None:
            return None
        return header.cwd is not None and header.cwd.rstrip("/\\") == project.rstrip("/\\")

    def admits_time(self, active: int) -> bool:
        earliest, latest = self.query.earliest, self.query.latest
        return (earliest is None or active >= earliest) and (latest is None or active <= latest)
