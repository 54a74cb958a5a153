"""The memory:// backend: the conformance kit, what its stores share, and its use through the public API."""

import ast
import inspect
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import turnlog
from turnlog import backends
from turnlog.backends import ConfigError, memory, open_backend
from turnlog.backends.testing import (
    CheckpointConformance,
    ErasureConformance,
    InProcessAttachmentConformance,
    InProcessConformance,
    LabelConformance,
    SeekingConformance,
    logs,
)

EXAMPLES = Path(__file__).parents[2] / "examples/sessions"


@pytest.fixture
def named():
    name = uuid.uuid4().hex
    yield f"memory://{name}"
    memory._named_stores.pop(name, None)


class TestMemory(
    InProcessConformance,
    SeekingConformance,
    CheckpointConformance,
    ErasureConformance,
    LabelConformance,
    InProcessAttachmentConformance,
):
    @pytest.fixture
    def location(self, named):
        return named

    def plant(self, location, session_id, version, header_line, body):
        open_backend(location)._store.sessions[session_id] = memory._Session(memory._Log(header_line, blocks=[body]))


def test_it_imports_only_what_a_backends_author_can():
    nodes = list(ast.walk(ast.parse(inspect.getsource(memory))))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and (node.level or "turnlog" in node.module)]
    assert not any(name.startswith("turnlog") for name in plain)
    assert {node.module for node in ours} == {"turnlog.backends"}
    assert {alias.name for node in ours for alias in node.names} <= set(backends.__all__)


def test_a_store_without_a_name_starts_empty_and_shares_nothing():
    with turnlog.open("memory://") as first, turnlog.open("memory://") as second:
        first.create("s").close()
        assert ([info.id for info in first.list()], list(second.list())) == (["s"], [])


def test_a_named_store_outlasts_closing_and_is_shared_by_that_name_only(named):
    with turnlog.open(named) as store:
        store.create("s").close()
    with turnlog.open(named) as store:
        assert [info.id for info in store.list()] == ["s"]
    assert not open_backend(f"{named}2").exists()


def test_the_lock_goes_with_a_claim_that_was_dropped():
    logs.create(backend := open_backend("memory://"), "s")
    backend.claim("s")
    logs.append(backend, "s", logs.rows(0, 1))


def test_options_are_refused():
    with pytest.raises(ConfigError, match=r"no options.*timeout"):
        open_backend("memory://", {"timeout": 1})


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_a_job_with_an_executor_works_on_this_store_and_not_on_a_workers_own(pool):
    with turnlog.open(EXAMPLES) as source, turnlog.open("memory://") as target, pool(1) as executor:
        assert turnlog.copy(source, target, executor=executor).ok
        assert turnlog.verify(target, executor=executor).ok
        ids = sorted(info.id for info in source.list())
        assert sorted(info.id for info in target.list()) == ids != []
        assert [target.read(each).messages() for each in ids] == [source.read(each).messages() for each in ids]
