"""LangGraph's own suite for checkpointers."""

import asyncio

import pytest

conformance = pytest.importorskip("langgraph.checkpoint.conformance", reason="needs the extra `dev`")

from turnlog.adapters.langgraph import TurnlogSaver  # noqa: E402


@pytest.mark.slow
def test_the_whole_suite_passes(any_store):
    @conformance.checkpointer_test(name="turnlog")
    async def saver():
        yield TurnlogSaver(any_store)

    results = asyncio.run(conformance.validate(saver)).results.values()

    assert [failure for result in results for failure in result.failures] == []
    assert all(result.detected for result in results)
    assert sum(result.tests_passed for result in results) >= 81
