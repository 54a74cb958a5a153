"""The compiled module against the Python path: the same events, byte for byte, or the same refusal."""

from collections import Counter
from itertools import islice
from random import Random

import pytest

import turnlog
from tests.format import spoiling
from tests.format.fuzz_scanner import AS_V4, check_claims, inputs
from tests.format.logs import REFUSALS, VERSIONS, Log
from tests.format.mutations import mutate
from turnlog.format import scanning
from turnlog.format.current import visible_messages
from turnlog.format.header import inspect_header
from turnlog.format.limits import MAX_NESTING
from turnlog.format.restore import Restoration

scanner = pytest.importorskip("turnlog.format._scanner", reason="the compiled module is not built")


@pytest.fixture
def on_both_paths(monkeypatch):
    """Calls a function with and without the module, and returns the result, which must be the same."""

    def call(function, *arguments):
        results = []
        for is_compiled in (True, False):
            monkeypatch.setattr(scanning, "is_compiled", is_compiled)
            results.append(function(*arguments))
        assert results[0] == results[1], arguments
        return results[0]

    return call


def outcome(header, blocks):
    """The verdict, the lines of the events that came before it, and what else reading tells."""
    restoration, events = Restoration(header, ()), []
    try:
        for event in restoration.events(blocks, keep_messages=True):
            events.append(event)
    except REFUSALS as refusal:
        return "refused", [event.line for event in events], repr(refusal)
    kept, parsed_again = (repr(list(visible_messages(events, restoration.validator.surface))) for _ in range(2))
    facts = restoration.seed_length, restoration.departures, restoration.codec.debris_bytes
    return "read", [event.line for event in events], kept, parsed_again, facts


def split(log):
    header_line, _, rows = spoiling.as_stored(log).partition(b"\n")
    return inspect_header(header_line + b"\n").require(), rows


def test_sound_streams(on_both_paths):
    random = Random(0)
    for _ in range(60):
        old = spoiling.streamed(random)
        for header, rows in (split(old), split(spoiling.upgraded(old))):
            assert on_both_paths(outcome, header, spoiling.in_blocks(rows, random))[0] == "read"


def test_an_inherited_part_that_ends_anywhere(on_both_paths):
    verdicts = Counter()
    for seed in range(4):
        log = spoiling.streamed(Random(seed))
        for cut in range(log.seq + 2):
            log.header["seedLength"] = cut
            header, rows = split(log)
            verdicts[on_both_paths(outcome, header, [rows])[0]] += 1
    assert verdicts["read"] and verdicts["refused"]


@pytest.mark.slow
@pytest.mark.parametrize("as_v4", [False, True])
def test_mutated_streams(on_both_paths, as_v4):
    random, verdicts = Random(1), Counter()
    for _ in range(150):
        log = spoiling.streamed(random)
        log = spoiling.upgraded(log) if as_v4 else log
        header, rows = split(log)
        for _ in range(8):
            blocks = spoiling.in_blocks(spoiling.spoil(rows, random), random)
            verdicts[on_both_paths(outcome, header, blocks)[0]] += 1
        mutate(log, random)
        header, rows = split(log)
        on_both_paths(outcome, header, [rows])
    assert min(verdicts["read"], verdicts["refused"]) > 100


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_mutated_logs_with_every_event_type(on_both_paths, version):
    random = Random(version)
    header, rows = split(spoiling.golden(version))
    assert on_both_paths(outcome, header, [rows])[0] == "read"
    for _ in range(60):
        on_both_paths(outcome, header, spoiling.in_blocks(spoiling.spoil(rows, random), random))


@pytest.mark.slow
def test_the_corpus(on_both_paths, corpus):
    def read(store, session_id):
        try:
            session = store.read(session_id)
        except turnlog.TurnlogError as error:
            return repr(error)
        return [event.line for event in session.events], repr(session.messages()), session.torn_tail

    folders = sorted({log.parents[2] for log in corpus.rglob("session*.jsonl*")})
    results = []
    for folder in folders:
        with turnlog.open(folder) as store:
            results += [on_both_paths(read, store, info.id) for info in store.list()]
    assert len(results) > 300 and {type(result) for result in results} == {str, tuple}


@pytest.mark.slow
def test_what_the_module_says_of_spoilt_rows_is_true():
    assert sum(check_claims(scanner.Scan, block, **options) for block, options in islice(inputs(0), 3000)) > 3000


def test_a_row_cut_at_any_byte_is_unusual():
    old = spoiling.streamed(Random(2))
    for log, options in ((old, {"join": True}), (spoiling.upgraded(old), AS_V4)):
        for line in map(spoiling.line, log.rows):
            for size in range(1, len(line) - 1):
                for cut in (line[:size], line[:size] + b"\n"):
                    assert list(scanner.Scan(cut, MAX_NESTING, **options)) == [(cut, None, None)]


@pytest.mark.parametrize("filler", [b"7", b'"a"'])
def test_a_long_array_is_usual_only_if_it_is_json_wherever_an_odd_element_lies(filler):
    strings = [b'"%s"' % text for text in (*spoiling.ESCAPES, *spoiling.NOT_UTF8, *spoiling.PUNCTUATION)]
    for odd in (b"", *spoiling.NUMBERS, *strings, *(spoiling.line(token)[:-1] for token in spoiling.TOKENS)):
        alone = b'{"a":[%s,%s]}\n' % (odd, filler)
        for shift in range(1, 17):  # Through every place in a stride.
            first = b"1" * shift if filler == b"7" else b'"%s"' % (b"a" * shift)
            line = b'{"a":[%s]}\n' % b",".join([filler, first, *[filler] * 20, odd, *[filler] * 20])
            assert check_claims(scanner.Scan, line) == check_claims(scanner.Scan, alone), line


def test_what_the_harness_writes_is_joined_and_abridged():
    log = Log.begun(0)
    call = {"kind": "tool-call-chunks", "index": 1, "id": "c", "name": "ls"}
    cited = log.packed("a", "é") + log.packed("\n") + log.packed("{", "}", **call) + log.packed("", **call)
    log.rows[-1]["data"] |= {key: log.rows[-1]["data"].pop(key) for key in ("dt", "args")}
    log.assistant(sourceEventSeqs=cited)

    *_, text, arguments, message = scanner.Scan(split(log)[1], MAX_NESTING, join=True)
    assert text[2] == (b"[1,1]", '["a","é","\\n"]'.encode(), 2, 3, 1004)
    assert arguments[2] == (b"[1,1]", b'["{","}",""]', 2, 3, 1007)
    assert b'"sourceEventSeqs":[[2,7]]' in message[1]

    current = spoiling.upgraded(log)
    *_, (_, abridged, _) = scanner.Scan(split(current)[1], MAX_NESTING, **AS_V4)
    current.edit("data.stream", [])
    assert abridged == spoiling.line(current.rows[-1])


@pytest.mark.parametrize("spelling", [b"tool-result", rb"tool-\u0072esult", b"tool-addition", b"tool-removal"])
@pytest.mark.parametrize(
    "chunk", [{"type": "block-start", "blockType": "BLOCK"}, {"type": "block-end", "block": {"type": "BLOCK"}}]
)
def test_a_stream_with_a_misplaced_block_is_not_left_out(on_both_paths, chunk, spelling):
    log = Log.begun(4)
    log.assistant(stream=[{"type": "chunk", "time": 1, "chunk": chunk}])
    header, rows = split(log)
    assert on_both_paths(outcome, header, [rows])[0] == "read"
    assert "does not belong" in on_both_paths(outcome, header, [rows.replace(b"BLOCK", spelling)])[2]
