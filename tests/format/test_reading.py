"""Recoverable, strict and transformed reading, and the messages that the model sees."""

import pytest

import turnlog
from tests.format.logs import VERSIONS, Log, image, keep, line, put, restore, text

each_version = pytest.mark.parametrize("version", VERSIONS)
NEXT_ROW = line({"type": "plan/mode", "seq": 9, "time": 1, "data": {"active": True}})


def read(root, log, tail, **options):
    put(root, log, bytes(log) + tail)
    with turnlog.open(root) as store:
        return store.read("s", **options)


@each_version
@pytest.mark.parametrize(
    "tail", [NEXT_ROW[:20], NEXT_ROW[:-1], b"\0" * 99, b"junk\n", b'{"type":"text-chunks"\n\xff\n{']
)
def test_an_unfinished_end_is_left_out_and_reported_unless_reading_is_strict(tmp_path, version, tail):
    session = read(tmp_path, Log.begun(version), tail)
    assert (len(session.events), session.torn_tail.size) == (3, len(tail))
    with pytest.raises(turnlog.CorruptLogError, match=f"after 3 events .* torn tail of {len(tail)} bytes"):
        read(tmp_path, Log.begun(version), tail, recovery="strict")


@each_version
@pytest.mark.parametrize(
    ("tail", "fault"),
    [
        (NEXT_ROW, "rows are missing"),
        (b"7\n", "not an object"),
        (b"junk\n" + NEXT_ROW, "not JSON, and more rows follow"),
        (NEXT_ROW.replace(b"plan", b"pl\xe4n"), "not UTF-8"),
    ],
)
def test_a_row_is_never_dropped_as_a_tail(tmp_path, version, tail, fault):
    log = Log.begun(version)
    with pytest.raises(
        turnlog.CorruptLogError, match=f"'s' .*jsonl.*line {len(log.rows) + 2} .*{fault}.*turnlog repair"
    ):
        read(tmp_path, log, tail)


def test_junk_before_packed_rows_is_not_passed_over():
    log = Log.begun(0)
    log.packed("a")
    with pytest.raises(turnlog.CorruptLogError, match=r"line 4 .*more rows follow"):
        restore(bytes(log).replace(b'{"type":"text-chunks"', b'junk\n{"type":"text-chunks"'))


@each_version
def test_transformed_reading_leaves_out_the_v4_rules(store, version):
    log = Log.begun(version)
    log.start_call()
    log.user()
    keep(store, log)
    with pytest.raises(turnlog.CorruptLogError, match="is pending"):
        store.read("s")
    session = store.read("s", validation="transformed")
    assert (session.events[3].type, session.messages()[-1]) == ("tool/call", log.rows[-1]["data"])


def test_transformed_reading_keeps_the_guard_on_types(store):
    log = Log()
    log.add("acme/x", {})
    keep(store, log)
    with pytest.raises(turnlog.UnsupportedFormatError, match="'acme/x' is unknown"):
        store.read("s", validation="transformed")


def test_transformed_reading_gives_no_messages_from_a_broken_surface(store):
    log = Log.begun()
    log.user(**log.replacing(0))
    keep(store, log)
    session = store.read("s", validation="transformed")
    with pytest.raises(turnlog.CorruptLogError, match="no longer visible"):
        session.messages()


def test_messages_follow_the_surface_and_leave_out_what_says_nothing(store):
    log = Log.begun()
    first, second, third = log.user(), log.assistant(), log.user([])
    log.assistant([])
    log.developer([])
    summary = log.user(**log.replacing(first, second))
    log.system([], **log.replacing(2))
    keep(store, log)
    assert store.read("s").messages() == [log.rows[summary]["data"], log.rows[third]["data"]]


def test_offloads_add_up_in_the_messages_but_not_in_events_or_replacements(store):
    log = Log.begun()
    kept, replaced = log.user([image(), text(), image(), image()]), log.user([image()])
    for seq, index in ((kept, 2), (kept, 0), (replaced, 0)):
        log.add("image/offload", {"targets": [{"seq": seq, "imageIndexes": [index]}]})
    log.user([image()], **log.replacing(replaced))
    keep(store, log)
    session, gone = store.read("s"), image() | {"offloaded": True}
    for _ in range(2):
        assert [message["content"] for message in session.messages()[1:]] == [[gone, text(), image(), gone], [image()]]
    assert [event.to_dict() for event in session.events] == log.rows


@each_version
def test_what_one_caller_does_to_a_payload_reaches_no_other(store, version):
    log = Log.begun(version)
    log.user()
    keep(store, log)
    session = store.read("s")
    for taken in (session.messages()[-1], session.events[-1].data, session.events[-1].to_dict()["data"]):
        taken["content"].clear()
    assert session.messages()[-1] == session.events[-1].data == log.rows[-1]["data"]
