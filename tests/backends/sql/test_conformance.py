import pytest

from tests.support.sql import SqlHooks
from turnlog.backends.testing import BackendConformance, ChecksumConformance


class TestSqlite(SqlHooks, BackendConformance, ChecksumConformance):
    @pytest.fixture
    def location(self, tmp_path):
        return f"sqlite:///{tmp_path}/new/store.db"


class TestPostgres(SqlHooks, BackendConformance, ChecksumConformance):
    @pytest.fixture
    def location(self, postgres_url):
        return postgres_url


class TestPostgresBehindPgBouncer(TestPostgres):
    locks = False

    @pytest.fixture
    def location(self, pgbouncer_url):
        return pgbouncer_url
