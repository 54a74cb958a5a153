"""A read-only backend for the SQLite store that early versions of the harness kept."""

from turnlog.backends.harness_sqlite.backend import APPLICATION_ID, HarnessSqliteBackend

__all__ = ["APPLICATION_ID", "HarnessSqliteBackend"]
