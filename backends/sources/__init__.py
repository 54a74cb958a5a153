"""Read-only stores: what other programs have written, for turnlog to read and copy from.

Each is a `base.ReadOnlyBackend`. The two that read a database are built on `sqlite.SqliteSource`.
"""
