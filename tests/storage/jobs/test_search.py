"""Searching what was said."""

import json
import random

import pytest

import turnlog
from tests.support.logs import plant, rows, statuses, turn, turns
from turnlog.backends.attachments import CHUNK_BYTES
from turnlog.core.erase.prefilter import Prefilter


def lines(store, pattern, **options):
    return [match.line for found in turnlog.search(store, pattern, **options) for match in found.matches]


@pytest.mark.parametrize("version", range(5))
def test_matches_have_the_seqs_that_reading_gives(any_store, version):
    plant(any_store, "s", version, turns(2, version=version, says="one\ntwo 汤"))
    [found] = turnlog.search(any_store, r"汤 \d$")
    seqs = [event.seq for event in any_store.read("s").events if event.type == "user/message"]
    assert [(match.seq, match.line) for match in found.matches] == list(
        zip(seqs, ["two 汤 1", "two 汤 2"], strict=True)
    )


@pytest.mark.parametrize("text", ["BEGIN\nkey\nEND", "BEGIN\r\nkey\r\nEND", "key\r\n", "key\n", "key\r"])
@pytest.mark.parametrize("before", [0, CHUNK_BYTES - 8])
def test_a_text_with_line_ends_is_found_once_in_a_message_and_in_a_file(store, text, before):
    whole = text + "\n" * text.endswith("\r")
    with store.create("s") as writer, writer.turn() as current:
        current.user([whole, writer.attach(b"." * before + whole.encode(), name="key.pem")])
    [found] = turnlog.search(store, text, fixed=True, backups=True)
    assert [match.place for match in found.matches] == [None, "attached file key.pem"]
    assert [line.split() for line in lines(store, text, fixed=True)] == [text.split()]


def test_the_prefilter_never_hides_a_match_however_json_escaped_it():
    chance, alphabet = random.Random(0), 'aAbkKsSiI /"\\\n\t<é汤😀\u212a\u017f\u0130ßΣς'

    def spelled(character):
        units = character.encode("utf-16-be").hex()
        escaped = "".join(
            "\\u" + chance.choice([str.upper, str.lower])(units[at : at + 4]) for at in range(0, len(units), 4)
        )
        plain = json.dumps(character, ensure_ascii=False)[1:-1]
        return chance.choice([plain, plain, escaped, "\\/" if character == "/" else plain])

    ruled_out = 0
    for _ in range(3000):
        text, ignore_case = "".join(chance.choices(alphabet, k=6)), chance.random() < 0.5
        wanted = text[1:4] if chance.random() < 0.5 else "".join(chance.choices(alphabet, k=2))
        wanted = wanted.swapcase() if ignore_case else wanted
        stored = "".join(map(spelled, text))
        stored = (
            json.dumps(stored, ensure_ascii=False) if chance.random() < 0.3 else stored
        )  # As in a call's arguments.
        if not Prefilter(wanted, ignore_case).may_match(stored.encode()):
            ruled_out += 1
            assert not turnlog.jobs.search.job._Query(wanted, ignore_case, True)._regex.search(text)
    assert ruled_out > 500


def test_compacted_messages_arguments_and_adapters_items_are_searched(store):
    with store.create("s") as writer:
        with writer.turn() as current:
            current.user("the secret is a/b")
            current.tool_result(current.tool_call("write", json.dumps({"text": "秘密\nsecond"})), "done")
        writer.compact("A summary")
    with store.create("sdk") as writer:
        writer.append("openai-agents/items", {"items": [{"role": "user", "content": "a secret too"}]})
    assert lines(store, "secret", fixed=True) == ["the secret is a/b", "a secret too"]
    assert lines(store, "secret", most=1, ids=["sdk"]) == ["a secret too"]
    assert (lines(store, "秘密"), lines(store, "summary"), lines(store, "turn/start")) == (["秘密"], ["A summary"], [])


def test_backups_and_torn_tails_are_searched_on_request(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        plant(store, "s", 0, turn(1, version=0))
        with open(store.stat("s").location, "ab") as file:
            file.write(b'{"type":"user/message","data":"hunter2 in a ta')
        store.append("s", turn(2, says="hunter2"), at=len(store.read("s").events))
        store.rollback("s", force=True)
        assert lines(store, "hunter2") == []
        matches = turnlog.search(store, "hunter2", backups=True)["s"].matches
        assert {(match.seq is None, match.backup) for match in matches} == {
            (True, None),
            (False, "session.v4.jsonl.1.bak"),
        }


def test_a_session_that_cannot_be_read_is_reported_and_stops_nothing(store):
    plant(store, "damaged", 4, rows(turn(1)) + b"garbage\n" + rows(turn(2), 10))
    plant(store, "other", 4, turn(1, says="ho"))
    plant(store, "sound", 4, turn(1))
    report = turnlog.search(store, "hi ")
    assert statuses(report) == {"damaged": "refused", "other": "no-match", "sound": "matched"}
    assert [match.line for match in report["damaged"].matches] == ["hi 1"]


def test_an_answer_that_broke_off_is_searched_with_the_backups(store):
    with store.create("s") as writer, pytest.raises(OSError), writer.turn() as current, current.stream() as stream:
        stream.text("the key is hun")
        stream.text("ter2")
        raise OSError
    assert (lines(store, "hunter2"), lines(store, "hunter2", backups=True)) == ([], ["the key is hunter2"])
