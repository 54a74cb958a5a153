"""The recipe in docs/jobs.md for bringing the Claude Agent SDK's own transcripts into a store."""

import asyncio
import json
import re
import textwrap
import uuid
from pathlib import Path

import pytest

import turnlog

pytest.importorskip("claude_agent_sdk", reason="the Claude Agent SDK is not installed")

PAGE = Path(__file__).parents[3] / "docs" / "jobs.md"


@pytest.mark.slow
def test_the_sdks_own_import_brings_a_transcript_and_its_subagent_once(tmp_path, monkeypatch):
    session_id, project = str(uuid.uuid4()), tmp_path / "claude" / "projects" / "-work"
    entries = [{"type": "user", "uuid": name, "message": {"role": "user", "content": name}} for name in ("top", "sub")]
    (project / session_id / "subagents").mkdir(parents=True)
    for path, entry in zip([f"{session_id}.jsonl", f"{session_id}/subagents/agent-a.jsonl"], entries, strict=True):
        (project / path).write_text(json.dumps(entry, separators=(",", ":")) + "\n")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    [recipe] = re.findall(r"```text\n(from claude_agent_sdk .*?)```", PAGE.read_text(), re.DOTALL)
    exec("async def main(store):\n" + textwrap.indent(recipe, "    "), names := {})

    with turnlog.open(tmp_path / "a.db") as store:
        for _ in range(2):
            asyncio.run(names["main"](store))
        stored = [event.data["entries"] for info in store.list() for event in store.read(info.id).events]
    assert stored == [[entry] for entry in entries]
