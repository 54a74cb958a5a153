"""Logs that real harnesses wrote, and the faults that users report, judged by the official harness after repair."""

import json
import shutil
from collections import Counter

import pytest

import turnlog
from tests.format.repairs.logs import lines, put, snapshot
from tests.support import harness

pytestmark = [harness.needs_harness, pytest.mark.slow]

MESSAGES = ("user/message", "assistant/message", "tool/result")


def stored_rows(store, id):
    with store._backend.read(id) as reader:
        return [json.loads(line) for line in (reader.header_line + b"".join(reader.blocks())).splitlines()]


def contents(rows):
    """Of every message that was ever in the conversation: what it says."""
    found = []
    for row in rows:
        if row["type"] in MESSAGES:
            message = row["data"].get("message", row["data"])
            blocks = [each for block in message["content"] for each in block.get("content", [block])]
            found.append((row["type"], [block.get("text", block.get("arguments")) for block in blocks]))
    return found


def test_the_refused_sessions_open_with_all_their_messages_in_order(corpus, tmp_path):
    expected, cases = {}, {}
    with turnlog.open(f"zstd://{tmp_path}") as gathered:
        for case in sorted(path for group in ("recorded", "upstream") for path in (corpus / group).glob("*/")):
            with turnlog.open(case) as store:
                for id in [verdict.id for verdict in turnlog.verify(store) if verdict.status == "refused"]:
                    header, *rows = stored_rows(store, id)
                    put(gathered, [header, *lines(rows)])
                    expected[id], cases[id] = contents(rows), case.name
        report = turnlog.repair(gathered, apply=True)

    assert len(report) == 29
    assert sorted(cases[outcome.id] for outcome in report.failures) == ["web-cordis-tool-round", "web-web-search-round"]
    repaired = [outcome.id for outcome in report if outcome.ok]
    answers = harness.read(tmp_path, *repaired)
    assert {id: contents(each["events"]) if each["ok"] else each for id, each in answers.items()} == {
        id: expected[id] for id in repaired
    }


def test_the_reported_faults_are_repaired_or_left_untouched(corpus, tmp_path):
    cases = json.loads((corpus / "faults/faults.json").read_text())
    with turnlog.open(f"zstd://{tmp_path}/gathered") as gathered:
        for name, case in cases.items():
            root = shutil.copytree(corpus / "faults" / name, tmp_path / name)
            for path in [root, *root.rglob("*")]:
                path.chmod(0o700)
            before = snapshot(root)
            with turnlog.open(root) as store:
                outcome = store.repair("s", apply=True, ignore_types=case["flags"][1:])
                if case["want"] == "stays refused":
                    assert (outcome.status, snapshot(root)) == ("declined", before), name
                    continue
                assert outcome.status == "repaired" or (outcome.status, case["want"]) == ("sound", "opens"), name
                assert set(before.values()) <= set(snapshot(root).values()), name
                header, *rows = stored_rows(store, "s")
            put(gathered, [header | {"id": name}, *rows])  # One run of the harness then judges them all.

    answers = harness.read(tmp_path / "gathered")
    assert Counter(case["want"] for case in cases.values())["stays refused"] + len(answers) == len(cases)
    for name, answer in answers.items():
        assert answer["ok"], answer
        found = (block.get("text", "")[:60] for message in answer["messages"] for block in message["content"])
        assert all(text in found for text in cases[name]["texts"]), name
