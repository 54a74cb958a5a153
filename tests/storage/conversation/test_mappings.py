"""An adapter's session as messages: turnlog's two mappings, and one of a third party."""

import asyncio
import os
import subprocess
import sys
import uuid

import pytest

import turnlog
from tests.support.model_rules import check_anthropic, check_openai
from turnlog.conversation import ClaudeEntries, pack, register_mapping
from turnlog.providers import to_anthropic, to_openai

THIRD_PARTY = """
from turnlog.conversation import Edit, ItemMapping

class Lines(ItemMapping):
    name = "Acme SDK"
    event_types = frozenset({"acme/lines"})

    def edit(self, event):
        return Edit(add=event.data)

    def to_messages(self, item):
        content = [{"type": "text", "text": item.value}]
        return [{"id": item.id, "role": "user", "source": {"kind": "user"}, "content": content}]
"""


@pytest.fixture
def store(tmp_path):
    with turnlog.open(tmp_path / "sessions") as store:
        yield store


def messages_after(store, *events):
    with store.create() as writer:
        for kind, data in events:
            writer.append(kind, data)
    messages = store.read(writer.id).messages()
    assert len({message["id"] for message in messages}) == len(messages)
    return messages


def outline(messages):
    def word(block):
        return block.get("text") or block.get("name") or block["type"]

    return [(message["role"], *map(word, message["content"])) for message in messages]


def entry(name, parent, role, *content, answer=None, **more):
    message = {"role": role, "content": list(content) or name, "id": answer}
    ids = {
        "uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, name)),
        "parentUuid": parent and str(uuid.uuid5(uuid.NAMESPACE_OID, parent)),
    }
    return {"type": role, "message": message, **ids, **more}


def use(name):
    return {"type": "tool_use", "id": name, "name": name, "input": {}}


def result(name):
    return {"type": "tool_result", "tool_use_id": name, "content": name.upper(), "is_error": name == "b"}


PARALLEL = [
    entry("Hello", None, "user"),
    entry("call a", "Hello", "assistant", use("a"), answer="m1"),
    entry("call b", "call a", "assistant", use("b"), answer="m1"),
    entry("result a", "call a", "user", result("a")),
    entry("result b", "call b", "user", result("b")),
    {"type": "custom-title", "customTitle": "T"},
    entry("Done", "result b", "assistant"),
]
START = [("user", "Hello"), ("assistant", "a"), ("assistant", "b"), ("tool", "A"), ("tool", "B"), ("assistant", "Done")]
BOUNDARY = entry("boundary", None, "system", subtype="compact_boundary")
TRANSCRIPTS = {
    "parallel calls": (PARALLEL, START),
    "a side chain": ([*PARALLEL, entry("Aside", "Hello", "assistant", isSidechain=True)], START),
    "a rewind": ([*PARALLEL, entry("Again", "Hello", "assistant")], [("user", "Hello"), ("assistant", "Again")]),
    "a changed entry": (
        [*PARALLEL, entry("Hello", None, "user", {"type": "text", "text": "Hi"})],
        [("user", "Hi"), *START[1:]],
    ),
    "a compaction": (
        [
            *PARALLEL,
            BOUNDARY,
            entry("Short", "boundary", "user", isCompactSummary=True),
            entry("Done", "Short", "assistant"),
            entry("Next", "Done", "user"),
        ],
        [("user", "Short"), ("assistant", "Done"), ("user", "Next")],
    ),
}


def ran(outcome, out="", err=""):
    return {"output": [{"stdout": out, "stderr": err, "outcome": outcome}]}


@pytest.mark.parametrize(
    ("tool", "output", "said", "is_error"),
    [
        ("shell", ran({"type": "exit", "exit_code": 0}, "ok"), "ok", False),
        ("shell", ran({"type": "exit", "exit_code": 2}, "3 failed", "oh"), "3 failed\noh\n[Exit code 2]", True),
        ("shell", ran({"type": "timeout"}), "[Timed out]", True),
        ("local_shell", {"call_id": None, "id": "c", "output": "ok"}, "ok", False),
        ("apply_patch", {"status": "failed", "output": "No such file"}, "No such file", True),
        (
            "computer",
            {"output": {"type": "computer_screenshot", "image_url": "data:image/png;base64,"}},
            "image",
            False,
        ),
    ],
)
def test_a_built_in_tools_items_are_a_call_and_its_result(store, tool, output, said, is_error):
    items = [
        {"role": "user", "content": "Go"},
        {"type": f"{tool}_call", "id": "item", "call_id": "c", "action": {"do": "it"}, "status": "completed"},
        {"type": f"{tool}_call_output", "id": "other", "call_id": "c", **output},
    ]
    messages = messages_after(store, ("openai-agents/items", {"items": items}))
    assert outline(messages) == [("user", "Go"), ("assistant", tool), ("tool", said)]
    assert messages[1]["content"][0]["arguments"] == '{"action": {"do": "it"}}'
    assert (messages[2]["toolCallId"], messages[2]["isError"]) == ("c", is_error)
    check_openai(to_openai(messages))


def test_a_file_that_cannot_be_sent_is_named_and_kept(store):
    parts = [
        {"type": "input_file", "filename": "a.pdf", "file_data": "data:,"},
        {"type": "input_image", "file_id": "f"},
    ]
    messages = messages_after(store, ("openai-agents/items", {"items": [{"role": "user", "content": parts}]}))
    assert all(f"[Attached file: {name}]" in str(to_openai(messages)) for name in ("a.pdf", "f"))
    assert [block["value"] for block in messages[0]["content"] if block["type"] == "opaque"] == parts


def test_the_items_of_the_openai_agents_sdk(store):
    image = {"type": "input_image", "image_url": "data:image/png;base64,UE5H"}
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Look."}, image]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "web_search_call", "id": "w"},
        *({"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "ab"),
        *({"type": "function_call_output", "call_id": name, "output": name.upper()} for name in "ab"),
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]},
        {"role": "user", "content": "Taken back"},
    ]
    messages = messages_after(
        store,
        ("openai-agents/items", {"items": items}),
        ("openai-agents/clear", {}),
        ("openai-agents/items", {"items": items}),
        ("openai-agents/pop", {}),
    )
    assert outline(messages) == [
        ("developer", "Be brief."),
        ("user", "Look.", "image"),
        *(("assistant", word) for word in ("Hm.", "opaque", "a", "b")),
        ("tool", "A"),
        ("tool", "B"),
        ("assistant", "Done."),
    ]
    check_openai(to_openai(messages))
    check_anthropic(to_anthropic(messages))


@pytest.mark.parametrize(("entries", "expected"), TRANSCRIPTS.values(), ids=TRANSCRIPTS)
def test_the_entries_of_the_claude_agent_sdk(store, entries, expected):
    messages = messages_after(store, ("claude-agent/entries", {"entries": entries}))
    assert outline(messages) == expected
    assert all(it["isError"] == (it["toolCallId"] == "b") for it in messages if it["role"] == "tool")
    check_openai(to_openai(messages))
    check_anthropic(to_anthropic(messages))


@pytest.mark.parametrize("name", TRANSCRIPTS)
def test_they_are_the_entries_that_the_sdk_itself_finds(store, tmp_path, name):
    sdk = pytest.importorskip("claude_agent_sdk")
    entries, session_id, theirs = TRANSCRIPTS[name][0], str(uuid.UUID(int=1)), sdk.InMemorySessionStore()
    asyncio.run(
        theirs.append({"project_key": sdk.project_key_for_directory(tmp_path), "session_id": session_id}, entries)
    )
    found = asyncio.run(sdk.get_session_messages_from_store(theirs, session_id, str(tmp_path)))
    messages = messages_after(store, ("claude-agent/entries", {"entries": entries}))
    assert [entries[int(it["id"].split(".")[1])]["uuid"] for it in messages] == [it.uuid for it in found]


def test_entries_without_parents_are_a_list_and_a_loop_ends(store):
    plain = [{"type": "user", "uuid": name, "message": {"content": name}} for name in ("a", None, "b")]
    plain[1]["message"]["content"] = "no uuid"
    assert outline(messages_after(store, ("claude-agent/entries", {"entries": plain}))) == [
        ("user", "a"),
        ("user", "no uuid"),
        ("user", "b"),
    ]
    loop = [entry("a", "b", "user"), entry("b", "a", "user"), entry("c", "b", "user")]
    assert len(messages_after(store, ("claude-agent/entries", {"entries": loop}))) == 3


def uuid_of(name):
    return entry(name, None, "user")["uuid"]


def compaction(summary, **kept):
    """A boundary that names the kept entries, and its summary."""
    boundary = entry(f"before {summary}", None, "system", subtype="compact_boundary", compactMetadata=kept)
    return [boundary, entry(summary, f"before {summary}", "user", isCompactSummary=True)]


def listing(anchor, *names):
    return {"preservedMessages": {"anchorUuid": uuid_of(anchor), "uuids": list(map(uuid_of, names))}}


def queued(name, parent, **members):
    attachment = {"type": "queued_command", "prompt": name, **members}
    return {"type": "attachment", "uuid": uuid_of(name), "parentUuid": uuid_of(parent), "attachment": attachment}


CHAT = [entry("q1", None, "user"), entry("a1", "q1", "assistant"), entry("q2", "a1", "user")]
KEPT = [*CHAT, *compaction("S", **listing("S", "a1", "q2"))]
SEGMENT = {"anchorUuid": uuid_of("S"), "headUuid": uuid_of("a1"), "tailUuid": uuid_of("q2")}
A2 = entry("a2", "S", "assistant")
SENT = {
    "preserved": ([*KEPT, A2], "S a1 q2 a2"),
    "preserved, and no answer yet": (KEPT, "S a1 q2"),
    "preserved, and answered there": ([*KEPT, entry("a2", "q2", "assistant")], "S a1 q2 a2"),
    "a preserved segment": ([*CHAT, *compaction("S", preservedSegment=SEGMENT), A2], "S a1 q2 a2"),
    "preserved twice": (
        [*KEPT, A2, *compaction("T", **listing("T", "q2", "a2")), entry("q3", "T", "user")],
        "T q2 a2 q3",
    ),
    "preserved before the summary": ([*CHAT, *compaction("S", **listing("before S", "q1", "a1")), A2], "q1 a1 S a2"),
    "preserved but unknown": ([*CHAT, *compaction("S", **listing("S", "a1", "nobody")), A2], "S a2"),
    "a gap": ([*CHAT, entry("x", None, "user", isSidechain=True), entry("q3", "lost", "user")], "q1 a1 q2 q3"),
    "a gap at the start": (CHAT[1:], "a1 q2"),
    "an error": (
        [*CHAT, entry("e", "q2", "assistant", isApiErrorMessage=True), entry("q3", "e", "user")],
        "q1 a1 q2 q3",
    ),
    "a queued prompt": ([*CHAT, queued("more", "q2"), entry("a2", "more", "assistant")], "q1 a1 q2 more a2"),
    "queued blocks at the end": ([*CHAT, queued("x", "q2", prompt=[{"type": "text", "text": "y"}])], "q1 a1 q2 y"),
}


@pytest.mark.parametrize(("entries", "expected"), SENT.values(), ids=SENT)
def test_a_transcript_has_what_claude_code_sends(store, entries, expected):
    messages = messages_after(store, ("claude-agent/entries", {"entries": entries}))
    assert [text for _, text in outline(messages)] == expected.split()


def test_an_event_type_has_one_mapping():
    register_mapping(ClaudeEntries())
    for taken in ("claude-agent/entries", "user/message"):
        rival = type("Rival", (ClaudeEntries,), {"event_types": frozenset({taken})})
        with pytest.raises(turnlog.ConfigError, match="is taken"):
            register_mapping(rival())


@pytest.mark.slow
def test_a_third_partys_mapping_is_registered_or_installed_and_no_sdk_is_imported(tmp_path):
    def python(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
        )

    (tmp_path / "acme.py").write_text(THIRD_PARTY)
    program = """
import sys, acme, turnlog
turnlog.conversation.register_mapping(acme.Lines())
with turnlog.open("sessions") as store, store.create("s") as writer:
    writer.append("acme/lines", ["Hello"])
    print(store.read("s").messages()[0]["content"], end=" ")
print({"agents", "claude_agent_sdk", "openai", "anthropic"} & set(sys.modules))
"""
    assert python("-c", program) == "[{'type': 'text', 'text': 'Hello'}] set()\n"
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[turnlog.mappings]\nacme = acme:Lines\n")
    assert python("-m", "turnlog", "show", "sessions", "s", "--event-type", "acme/lines").endswith(
        "#0 user\n    Hello\n"
    )


@pytest.mark.parametrize(
    ("history", "last", "count"),
    [
        ("call:a result:a call:b result:b result:lost", 1, 1),
        ("call:a result:a call:b result:b result:lost", 2, 3),
        ("call:a result:a call:b result:b result:a", 1, 5),
        ("call:z result:z call:a call:b result:a result:b result:lost", 2, 5),
    ],
)
def test_a_result_without_a_call_does_not_lengthen_the_last_messages(store, history, last, count):
    kinds = {
        "call": {"type": "function_call", "name": "f", "arguments": "{}"},
        "result": {"type": "function_call_output", "output": "done"},
    }
    items = [kinds[kind] | {"call_id": call_id} for kind, call_id in (word.split(":") for word in history.split())]
    messages = messages_after(store, ("openai-agents/items", {"items": items}))
    assert store.messages(store.list()[0].id, last=last) == messages[-count:]


def test_a_claude_answer_goes_back_whole_but_for_a_signature_that_a_compaction_voided(store):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
    cited = {"type": "text", "text": "Yes.", "citations": [{"type": "char_location", "cited_text": "yes"}], "new": 1}
    chat = [entry("q1", None, "user"), entry("a1", "q1", "assistant", thinking, cited)]

    def answer_sent(*entries):
        sent = to_anthropic(messages_after(store, ("claude-agent/entries", {"entries": list(entries)})))
        return sent["messages"][1]["content"]

    assert answer_sent(*chat) == [thinking, cited]
    assert answer_sent(*chat, *compaction("S", **listing("S", "a1"))) == [cited]


NOTE = entry("note", None, "system")
LONG = [entry("Long", "Hello", "assistant", {"type": "text", "text": "x" * 300_000})]


@pytest.mark.parametrize("between", [[], LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    ("later", "title"),
    [
        ([entry("Next", "Hello", "user")], "Hello"),
        ([entry("Hello", "note", "user", {"type": "text", "text": "Edited"})], "Edited"),
        ([entry("Hello", "note", "user", {"type": "text", "text": "Packed"}, big=2**60)], "Packed"),
        ([entry("Rewound", "note", "user")], "Rewound"),
        ([BOUNDARY, entry("Short", "boundary", "user", isCompactSummary=True), entry("Next", "Short", "user")], "Next"),
    ],
)
def test_the_title_of_a_claude_transcript_is_its_first_prompt_that_still_stands(tmp_path, between, later, title):
    with turnlog.open(tmp_path / "s.db") as store:
        with store.create("s") as writer:
            for batch in ([NOTE], [entry("Hello", "note", "user")], between, later):
                writer.append(ClaudeEntries.ENTRIES, pack({"entries": batch}))
        assert store.summary("s").title == title
