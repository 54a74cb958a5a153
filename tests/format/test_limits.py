"""Each limit at and just past its bound, and logs that could cost their size squared, read by a process with caps."""

import subprocess
import sys
from itertools import chain, repeat

import pytest
import zstandard

import turnlog
from tests.format.cases import each
from tests.format.logs import Log, put, restore
from turnlog.backends.testing.logs import change, claimed
from turnlog.format.limits import MAX_HEADER_BYTES, MAX_NESTING, MAX_ROW_BYTES, MAX_ZSTD_WINDOW_BYTES, MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's caps on a process")

# The processor cap is no measure of speed: it is many times what these logs take, and a fraction of their square.
READER = """
import resource, sys, turnlog
location, mib, *ids = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_DATA, (int(mib) << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
with turnlog.open(location) as store:
    for session_id in ids:
        try:
            session = store.read(session_id)
            print(len(session.events), "events,", len(session.messages()), "messages")
        except turnlog.TurnlogError as error:
            print(f"{type(error).__name__}: {error.reason}")
"""


def read_capped(location, *ids, mib=300):
    done = subprocess.run([sys.executable, "-c", READER, location, str(mib), *ids], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def keep_bytes(store, session_id, pieces=(), header=None):
    usual = bytes(Log(4, session_id))
    with claimed(store._backend, session_id, usual) as claim:
        claim.commit(change(None, live=claim.stage(header or usual, pieces)))


def row_of(length):
    """In pieces. The length leaves out the LF."""
    start, end = b'{"type":"todo/write","seq":0,"time":1,"data":"', b'"}'
    whole, rest = divmod(length - len(start + end), MIB)
    return chain([start], repeat(b"x" * MIB, whole), [b"x" * rest + end + b"\n"])


def nested_row(depth):
    return b'{"type":"todo/write","seq":0,"time":1,"data":%s}\n' % (b"[" * (depth - 1) + b"]" * (depth - 1))


@pytest.mark.slow
def test_the_header_limit(store, location):
    for session_id, size in (("at", MAX_HEADER_BYTES), ("past", MAX_HEADER_BYTES + 1)):
        padding = "x" * (size - len(bytes(Log(4, session_id, agentPreset=""))))
        keep_bytes(store, session_id, header=bytes(Log(4, session_id, agentPreset=padding)))
    at, past = read_capped(location, "at", "past")
    assert at == "0 events, 0 messages"
    assert "header line is longer than the limit of 1 MiB" in past


@pytest.mark.slow
def test_the_row_limit(store, location):
    keep_bytes(store, "at", row_of(MAX_ROW_BYTES))
    keep_bytes(store, "past", row_of(MAX_ROW_BYTES + 1))
    assert read_capped(location, "at", mib=800) == ["1 events, 0 messages"]
    assert read_capped(location, "past") == ["UnsupportedFormatError: a row is longer than the limit of 128 MiB"]
    store.delete("at")
    store.delete("past")


@pytest.mark.slow
def test_the_nesting_limit(store, location):
    for session_id, depth in (("at", MAX_NESTING), ("past", MAX_NESTING + 1), ("far", 5_000_000)):
        keep_bytes(store, session_id, [nested_row(depth)])
    refusal = "NestingError: on line 2, JSON is nested deeper than the limit of 200 levels"
    assert read_capped(location, "at", "past", "far") == ["1 events, 0 messages", refusal, refusal]


def test_brackets_in_text_are_no_nesting():
    log = Log()
    log.add("todo/write", ['\\"[{' * 300, "\\", "[" * 300])
    assert restore(log)["events"] == log.rows


def test_blocks_nested_to_the_limit_do_not_overflow_the_stack():
    log, content = Log.begun(0), []
    for _ in range((MAX_NESTING - 3) // 2):
        content = [{"type": "tool-result", "toolCallId": "c", "content": content}]
    log.user(content)
    with pytest.raises(turnlog.CorruptLogError, match="tool-result block"):
        restore(log)


def test_a_log_at_the_nesting_limit_stays_readable_where_converting_deepens_it(tmp_path):
    log, usage = Log.begun(0), []
    for _ in range(MAX_NESTING - 4):
        usage = [usage]
    log.assistant(sourceEventSeqs=[log.chunk("usage", usage=usage)])
    put(tmp_path, log)
    with turnlog.open(tmp_path) as store:
        session = store.read("s")
    assert session.messages() == session.messages() == [log.rows[-1]["data"]["message"]]


def test_the_window_limit(tmp_path):
    for session_id, window in (("at", MAX_ZSTD_WINDOW_BYTES), ("past", 2 * MAX_ZSTD_WINDOW_BYTES)):
        parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=window.bit_length() - 1)
        stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
        log = Log(4, session_id)
        plain = put(tmp_path, log, zstandard.compress(bytes(log)) + stream.compress(nested_row(2)) + stream.flush())
        plain.replace(f"{plain}.zstd")
    at, past = read_capped(str(tmp_path), "at", "past", mib=400)
    assert at == "1 events, 0 messages"
    assert past.startswith("UnsupportedFormatError") and "window larger than the limit of 128 MiB" in past


@pytest.mark.slow
def test_a_bomb_is_refused_in_less_memory_than_it_holds(store, location):
    if location.startswith("jsonl"):  # Nothing is compressed there, but a sparse file is as cheap.
        keep_bytes(store, "bomb", [b'{"type":"'])
        with open(store.stat("bomb").location, "r+b") as file:
            file.truncate(512 * MIB)
    else:
        keep_bytes(store, "bomb", row_of(512 * MIB))
        assert store.stat("bomb").size < MIB
    assert read_capped(location, "bomb") == ["UnsupportedFormatError: a row is longer than the limit of 128 MiB"]


MANY = 20_000


def replacements_at_the_far_end(log):
    for _ in range(MANY):
        last = log.user([])
    for _ in range(MANY):
        last = log.user([], **log.replacing(last))
    return MANY


def replacements_that_cite_everything(log):
    last = log.user([])
    for _ in range(3 * MANY if log.version == 4 else MANY):  # Without the steps, an event costs far less.
        last = log.user([], **log.replacing(last) | {"sourceEventSeqs": [[0, last]]})
    return 1


def the_same_after_an_insertion(log):
    log.end_step()
    log.queue()
    log.start_turn()
    return replacements_that_cite_everything(log)


def held_events(log):
    cited = [log.chunk()]
    for _ in range(MANY):
        log.add("plan/mode", {"active": True})
    for _ in range(MANY):
        cited.append(log.chunk())
        log.add("plan/mode", {"active": True})
    log.assistant(sourceEventSeqs=cited)
    return 1


LARGE = {
    "a long surface": (4, replacements_at_the_far_end),
    "ranges in v4": (4, replacements_that_cite_everything),
    "ranges through each step": (0, replacements_that_cite_everything),
    "ranges after an insertion": (3, the_same_after_an_insertion),
    "held events": (0, held_events),
}


@pytest.mark.slow
@each(LARGE)
def test_time_is_linear(tmp_path, name):
    version, fill = LARGE[name]
    log = Log.begun(version)
    visible = fill(log) + (version >= 3)
    put(tmp_path, log)
    assert read_capped(str(tmp_path), "s")[0].endswith(f" events, {visible} messages")
