"""Whatever is done to a log, it is read in full or refused with a `TurnlogError`, and by every path alike."""

import random

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import turnlog
from tests.format.cases import ask_harness
from tests.format.logs import REFUSALS, VERSIONS, Log, content_of, line, put, restore
from tests.format.mutations import mutate, respelled
from tests.format.scenes import scenes_of, staged
from tests.support.harness import needs_harness
from turnlog.format.rows import PAYLOAD_REFERENCES, expand, pack, translate_references
from turnlog.format.shapes import Scope
from turnlog.format.step import Insertions

seeded = settings(max_examples=300)

STAGES = [(version, name) for version in VERSIONS for name in scenes_of(version)]
# These take the fast paths, which skip or join what the general one parses.
STREAMING = [(0, "chunks"), (1, "attempts"), (4, "streams")]
logs = (st.sampled_from(STAGES) | st.sampled_from(STREAMING)).map(lambda stage: staged(*stage))
NOISE = [b"", b"\n", b"\0", b"\xff", b"\\", b'"', b"{", b"]", b",", b"\\ud800", b"1e999", b"9" * 5000, b"-", b"[" * 300]
splices = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 4), st.sampled_from(NOISE) | st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)


def spliced(stored, changes):
    for share, length, noise in changes:
        at = int(share * len(stored))
        stored = stored[:at] + noise + stored[at + length :]
    return stored


def use_fully(root):
    with turnlog.open(root) as store:
        for validation in ("current", "transformed"):
            try:
                session = store.read("s", validation=validation)
            except REFUSALS as error:
                assert str(error).startswith("session 's' (") and str(error).isprintable()
                continue
            for seq, event in enumerate(session.events):
                whole = event.to_dict()
                assert (whole["seq"], whole["type"], whole["data"]) == (seq, event.type, event.data)
            try:
                assert session.messages() == session.messages()
            except REFUSALS:
                assert validation == "transformed"


def verdict(stored):
    try:
        read = restore(stored)
    except REFUSALS:
        return None
    return content_of(read), read["departures"]


@pytest.mark.slow
@seeded
@given(logs, splices)
def test_damaged_bytes(tmp_path_factory, log, changes):
    root = tmp_path_factory.getbasetemp() / f"bytes-v{log.version}"
    put(root, log, spliced(bytes(log), changes))
    use_fully(root)


@pytest.mark.slow
@settings(seeded, max_examples=100)
@given(logs, splices)
def test_damaged_frames(tmp_path_factory, log, changes):
    root = tmp_path_factory.getbasetemp() / f"frames-v{log.version}"
    # Without checksums, damage gets as far as the rows.
    frames = b"".join(zstandard.compress(line(value)) for value in [log.header, *log.rows])
    plain = put(root, log, spliced(frames, changes))
    plain.replace(f"{plain}.zstd")
    use_fully(root)


@pytest.mark.slow
@seeded
@given(logs, st.integers(0), st.integers(1, 3))
def test_damaged_rows(tmp_path_factory, log, seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        mutate(log, chance)
    root = tmp_path_factory.getbasetemp() / f"rows-v{log.version}"
    put(root, log)
    use_fully(root)
    assert verdict(bytes(log)) == verdict(respelled(log)) or b"<goal_state>" in bytes(log)  # That text fixes an order.


@pytest.mark.slow
@seeded
@given(st.sampled_from(STREAMING), splices)
def test_the_fast_paths_take_exactly_the_bytes_that_the_general_one_takes(stage, changes):
    log = staged(*stage)
    rows = spliced(b"".join(map(line, log.rows)), changes)
    assert verdict(line(log.header) + rows) == verdict(line(log.header) + rows.replace(b"\n{", b"\n {"))


@seeded
@given(st.sets(st.integers(0, 20)), st.sets(st.integers(0, 20)))
def test_a_range_is_renumbered_as_its_members_are(cited, inserted):
    scope = Scope()
    scope.seq, insertions = 21, Insertions(scope)
    for seq in sorted(inserted):
        insertions.insert_before(seq)
    row = {"type": "user/message", "sourceEventSeqs": pack(sorted(cited))}
    translate_references(row, insertions.new_seq, PAYLOAD_REFERENCES, insertions.moved_with)
    assert expand(row["sourceEventSeqs"]) == [insertions.new_seq(seq) for seq in sorted(cited)]


@pytest.mark.slow
@needs_harness
def test_the_harness_agrees_on_changed_logs(tmp_path):
    chance, changed = random.Random(1), []
    for number, version in enumerate([0, 1, 2, 3] * 15 + [4] * 300):
        log = Log.begun(version, f"s{number}")
        chance.choice(list(scenes_of(version).values()))(log)
        log.end_step()
        mutate(log, chance)
        # Left alone by the change, so that the harness cannot drop a damaged row as a tail.
        log.end_turn()
        changed.append(log)
    for log, theirs in zip(changed, ask_harness(tmp_path, changed), strict=True):
        content, departures = verdict(log) or (None, None)
        assert (None if departures else content) == (content_of(theirs) if theirs["ok"] else None), bytes(log)
