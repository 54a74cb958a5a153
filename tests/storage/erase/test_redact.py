"""Taking a text out of a session, wherever the session has it."""

import base64
import json

import pytest

import turnlog
from tests.support.logs import grow, note, plant, plant_old, rows, saved_tails, snapshot, statuses, turn, turns
from tests.support.meanwhile import just_before
from tests.support.secrets import MARKER, SECRET, holders, is_gone
from turnlog.backends import Change
from turnlog.core.erase.redact import Findings
from turnlog.core.write import fork


def chat(store, session_id="s", says=f"my key is {SECRET}", **options):
    with store.create(session_id, exist_ok=True, **options) as writer, writer.turn() as current:
        current.user(says)
        current.assistant("noted")


def words(store, session_id="s"):
    return [block.get("text") for message in store.messages(session_id) for block in message["content"]]


def save_tail(store, tail):
    with store._backend.claim("s") as claim:
        claim.commit(Change.of(store._backend.stat("s"), tails=(tail,)))


def everywhere(store):
    """A session with the text in an old backup, the live log, a label, a tail and a file, and a fork of it."""
    plant(store, "s", 0, turns(2, version=0, says=SECRET))
    store.upgrade("s")
    block = store.attach("s", f"KEY={SECRET}\n".encode(), name=".env")
    with store.resume("s") as writer, writer.turn() as current:
        current.user([block])
        with current.stream() as stream:
            for piece in ("it is ", SECRET[:3], SECRET[3:9], SECRET[9:] + "."):
                stream.text(piece)
    store.label("s", {"title": f"about {SECRET}", "user": "7"})
    save_tail(store, b'{"type":"user/message","data":"' + SECRET.encode())
    store.fork("s", child_id="fork")
    return block


def test_the_text_goes_from_every_place_and_the_session_goes_on(any_store):
    block = everywhere(any_store)
    chat(any_store, "other", "nothing")
    before, outline = snapshot(any_store), [(e.seq, e.type, e.time) for e in any_store.read("s").events]
    assert holders(any_store) == ["fork", "s"]
    plan = turnlog.redact(any_store, [SECRET], dry_run=True)
    assert snapshot(any_store) == before

    report = turnlog.redact(any_store, [SECRET])
    assert statuses(report) == statuses(plan) == {"fork": "redacted", "other": "unchanged", "s": "redacted"}
    assert list(report["s"].places.values()) == [4, 2, 1, 1, 1]
    assert is_gone(any_store) and SECRET not in repr(list(report))
    assert [(e.seq, e.type, e.time) for e in any_store.read("s").events] == outline
    assert any_store.summary("s").labels == {"title": f"about {MARKER}", "user": "7"}
    assert saved_tails(any_store, "s") == [b'{"type":"user/message","data":"[redacted]']
    new_block = any_store.messages("s")[-2]["content"][0]
    assert any_store.read_attachment(new_block) == b"KEY=[redacted]\n" and new_block["attachment"]["bytes"] == 15
    with pytest.raises(turnlog.AttachmentNotFoundError):
        any_store.read_attachment(block)
    assert turnlog.verify(any_store).ok and turnlog.redact(any_store, [SECRET]).totals == {"unchanged": 3}
    chat(any_store, says="go on")
    assert words(any_store)[-3:] == [f"it is {MARKER}.", "go on", "noted"]
    assert turnlog.free_backups(any_store)["s"].status == "freed"


def test_a_rollback_is_as_safe_as_before_and_brings_nothing_back(store):
    plant(store, "s", 0, turns(1, version=0, says=SECRET))
    store.upgrade("s")
    store.move("s", "/new")
    assert turnlog.redact(store, SECRET).ok
    store.rollback("s")
    assert store.read("s").header.cwd == "/work" and is_gone(store)


def test_a_backup_keeps_events_of_its_own(any_store):
    plant_old(any_store)
    any_store.upgrade("s")
    chat(any_store)
    any_store.rollback("s", force=True)
    [backup] = any_store.backups("s")
    assert turnlog.redact(any_store, SECRET)["s"].places == {f"the backup {backup.name}": 1}
    assert is_gone(any_store) and turnlog.free_backups(any_store)["s"].status == "unchanged"
    any_store.rollback("s", force=True)
    assert words(any_store)[-2] == f"my key is {MARKER}"


def test_a_named_session_brings_what_came_from_it_and_no_other(store):
    chat(store)
    store.fork("s", child_id="fork")
    chat(store, "helper", parent_session="fork", origin="subagent", delegation_depth=1)
    chat(store, "other")
    plant(store, "broken", 4, rows(turn(1, says=SECRET)) + rows(turn(2), 30))
    [salvaged] = store.repair("broken", apply=True, salvage=True).created
    report = turnlog.redact(store, SECRET, ["s", "broken"])
    assert statuses(report) == dict.fromkeys(["s", "fork", "helper", salvaged], "redacted") | {"broken": "refused"}


@pytest.mark.parametrize("texts", [["abc"], [SECRET, "  a  "], [], [None], ["dact"]])
def test_a_text_that_is_too_short_is_refused(store, texts):
    chat(store)
    with pytest.raises(turnlog.ConfigError):
        turnlog.redact(store, texts)
    assert holders(store) == ["s"]


@pytest.mark.parametrize("text", ["session-name", "user/mess", "call-4711", "content", "completed"])
def test_a_text_in_an_id_or_a_type_leaves_the_session_whole(store, text):
    with store.create("the-session-name") as writer, writer.turn() as current:
        current.user(f"say {text}")
        current.tool_result(current.tool_call("ls", {}, id="call-4711"), "ok")
    before = snapshot(store)
    for dry_run in (True, False):
        [outcome] = turnlog.redact(store, text, dry_run=dry_run)
        assert outcome.status == "failed" and text not in outcome.reason and snapshot(store) == before


def test_a_session_in_use_fails_only_if_it_has_the_text(store):
    chat(store)
    chat(store, "other", "nothing")
    with store.resume("s"), store.resume("other"):
        assert statuses(turnlog.redact(store, SECRET)) == {"other": "unchanged", "s": "failed"}
    assert holders(store) == ["s"]


def test_a_backend_that_keeps_tails_is_found_out(store, monkeypatch):
    chat(store)
    save_tail(store, SECRET.encode())
    of = Change.of
    monkeypatch.setattr(Change, "of", lambda entry, **members: of(entry, **members | {"drop_tails": ()}))
    assert "tails" in turnlog.redact(store, SECRET).failures[0].reason


def test_a_torn_tail_is_cleaned_and_saved(folder):
    plant(folder, "s", 4, turn(1))
    with open(folder.stat("s").location, "ab") as file:
        file.write(b'{"type":"text-chunks","data":{"texts":["sk-live","-4f9XqT7bZ2","and sk-live-4f9')
    assert holders(folder) == ["s"] and turnlog.redact(folder, SECRET).ok
    assert saved_tails(folder, "s") == [b'{"type":"text-chunks","data":{"texts":["[redacted]and [redacted]']


def test_the_project_may_have_the_text(store):
    chat(store, says="hi", cwd=f"/home/{SECRET}/work")
    assert turnlog.redact(store, SECRET).ok and store.read("s").header.cwd == f"/home/{MARKER}/work"
    assert is_gone(store)


def test_a_title_that_was_cut_within_the_text_loses_its_part(store):
    chat(store)
    grow(store, "s", rows([note({"title": f"my key is {SECRET[:12]}"})], len(store.read("s").events)))
    store.label("s", {"title": f"my key is {SECRET[:12]}…"})
    assert turnlog.redact(store, SECRET).ok and is_gone(store, SECRET[:9])
    assert store.summary("s").title == f"my key is {MARKER}…"


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ('pa"ss\\wörd', json.dumps({"a": json.dumps(['x pa"ss\\wörd'])}), json.dumps({"a": '["x [redacted]"]'})),
        ("one\ntwo", ["one\ntwo", r'said "one\ntwo'], [MARKER, f'said "{MARKER}']),
        ("nancy", ['["\\nancy", "nancy"]', "C:\\nancy"], ['["\\nancy", "[redacted]"]', f"C:\\{MARKER}"]),
        ("41111111", [41111111, 411111112, '{"a": 41111111}'], [MARKER, 411111112, '{"a": "[redacted]"}']),
        ("abab", "ababab", MARKER),
        (SECRET, {SECRET: 1, MARKER: 2}, {MARKER + "*": 1, MARKER: 2}),
        (SECRET, {"id": SECRET, "type": "\ud83d" + SECRET}, {"id": MARKER, "type": "\ud83d" + MARKER}),
        *(
            (SECRET, *(base64.b64encode(b"\xb2" * shift + each).decode() for each in pair))
            for shift in range(3)
            for pair in [(SECRET.encode(), b"[redacted]********")]
        ),
    ],
)
def test_a_text_is_found_in_any_spelling(store, text, value, expected):
    plant(store, "s", 4, [note({"value": value})])
    assert holders(store, text) == ["s"] and turnlog.redact(store, text).ok
    assert store.read("s").events[0].data == {"value": expected}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"a {SECRET}".encode("utf-16"), f"a {MARKER}".encode("utf-16")),
        (b"\0\xff" + SECRET.encode() + b"\xe6", b"\0\xff[redacted]********\xe6"),
        (b"x" * (2**20 - 5) + SECRET.encode() * 2, b"x" * (2**20 - 5) + b"[redacted]" * 2),
    ],
    ids=["utf-16", "binary", "across chunks"],
)
def test_an_attached_file_is_replaced_by_a_cleaned_copy(store, content, expected):
    store.create("s").close()
    chat(store, says=[store.attach("s", content, name="file")])
    assert holders(store) == ["s"] and turnlog.redact(store, SECRET).ok and is_gone(store)
    assert store.read_attachment(store.messages("s")[0]["content"][0]) == expected


def test_a_file_that_another_session_has_too_is_reported(store):
    for session_id in ("s", "other"):
        store.create(session_id).close()
        chat(store, session_id, [store.attach(session_id, SECRET.encode(), name="key")])
    assert statuses(turnlog.redact(store, SECRET, ["s"])) == {"s": "incomplete"}
    assert turnlog.redact(store, SECRET).ok and is_gone(store)


@pytest.mark.parametrize("named", [None, ["s"]])
def test_a_fork_that_is_made_after_the_sessions_were_chosen_is_redacted_too(store, named):
    chat(store)
    with just_before(Findings, "erase", lambda: store.fork("s", child_id="late")):
        report = turnlog.redact(store, [SECRET], named)
    assert statuses(report) == {"s": "redacted", "late": "redacted"} and is_gone(store)


@pytest.mark.parametrize("step", ["first_own_events", "publish"])
def test_a_fork_that_has_read_the_text_before_it_was_redacted_is_not_made(store, step):
    chat(store)
    redacting = just_before(fork, step, lambda: turnlog.redact(store, [SECRET]))
    with redacting, pytest.raises(turnlog.WriteConflictError, match="redacted"):
        store.fork("s", child_id="late")
    assert [info.id for info in store.list()] == ["s"] and is_gone(store)
    store.fork("s", child_id="late")
    assert words(store, "late") == words(store)
