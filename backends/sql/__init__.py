"""Sessions in SQL. `backend`, `claim`, `staging`, `commit`, `reader` and `labels` are shared by SQLite and PostgreSQL.

`database` says what they need from either, and the modules named `sqlite*` and `postgres*` provide it.
"""
