import pytest

from tests.support.sql import SqlHooks
from turnlog.backends.testing import (
    ActivityIndexConformance,
    BackendConformance,
    BatchConformance,
    CheckpointConformance,
    ChecksumConformance,
    DirectWriteConformance,
    ErasureConformance,
    LabelConformance,
    MonitorConformance,
    SeekingConformance,
)


class SqlConformance(
    SqlHooks,
    BackendConformance,
    ChecksumConformance,
    SeekingConformance,
    CheckpointConformance,
    DirectWriteConformance,
    ErasureConformance,
    LabelConformance,
    ActivityIndexConformance,
    BatchConformance,
    MonitorConformance,
):
    """Every test that applies to an SQL store."""


class TestSqlite(SqlConformance):
    @pytest.fixture
    def location(self, tmp_path):
        return f"sqlite:///{tmp_path}/new/store.db"


class TestPostgres(SqlConformance):
    @pytest.fixture
    def location(self, postgres_url):
        return postgres_url


class TestPostgresBehindPgBouncer(TestPostgres):
    locks = False

    @pytest.fixture
    def location(self, pgbouncer_url):
        return pgbouncer_url
