"""Sessions in SQL: one implementation for SQLite and PostgreSQL, and a reader for the harness's retired store."""
