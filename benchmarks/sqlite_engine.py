"""What SQLAlchemy's pool and engine would add to an append on SQLite: python benchmarks/sqlite_engine.py FOLDER"""

import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing

import sqlalchemy

TABLES = "PRAGMA journal_mode = WAL; CREATE TABLE logs (size); CREATE TABLE blocks (data); INSERT INTO logs VALUES (0)"
WRITES = ["UPDATE logs SET size = size + 1", "INSERT INTO blocks VALUES (zeroblob(300))"]


def measure(path: str) -> dict[str, float]:
    """The median seconds of one durable transaction, made in each of three ways by turns."""
    driver = sqlite3.connect(path, isolation_level=None)
    driver.executescript(TABLES)
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", isolation_level="AUTOCOMMIT")
    statements = [sqlalchemy.text(sql) for sql in ("BEGIN IMMEDIATE", *WRITES)]

    def on_driver(connection: sqlite3.Connection = driver) -> None:
        for sql in ("BEGIN IMMEDIATE", *WRITES, "COMMIT"):
            connection.execute(sql)

    def through_pool() -> None:
        with closing(engine.raw_connection()) as pooled:
            on_driver(pooled.driver_connection)

    def through_engine() -> None:
        with engine.begin() as connection:
            for statement in statements:
                connection.execute(statement)

    ways = {"driver": on_driver, "pool": through_pool, "engine": through_engine}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1000):
        for name, append in ways.items():
            started = time.perf_counter()
            append()
            seconds[name].append(time.perf_counter() - started)
    driver.close()
    engine.dispose()
    return {name: statistics.median(times) for name, times in seconds.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        for way, median in measure(f"{folder}/benchmark.db").items():
            print(f"{way}: {median * 1e6:.0f} µs")
