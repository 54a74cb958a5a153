"""A bucket goes back to an earlier state, while programs that knew the later one stay open."""

import json
import random
from pathlib import Path

import pytest

import turnlog
from tests.support.blobs import DictBlobs
from tests.support.s3 import raw_s3
from turnlog.backends import WriteConflictError
from turnlog.backends.objects import journal
from turnlog.backends.objects.segments import RECENT_BYTES
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import rows


def stored(name):
    driver = DictBlobs()
    for key, content in json.loads((Path(__file__).parent / name).read_text()).items():
        driver.put(key.removeprefix("store/"), bytes.fromhex(content))
    return driver


@pytest.mark.parametrize("older", [False, True], ids=["a new log", "a log that was stored without a CRC"])
@pytest.mark.parametrize("more", [0, 1, 2 * RECENT_BYTES], ids=["at the end", "in the record", "in a segment"])
def test_a_position_that_a_restore_undid_is_refused_though_the_log_is_as_long_again(older, more):
    backend = (driver := stored("layout_2.json") if older else DictBlobs()).open()
    kept = logs.revision(backend, "s") if older else logs.create(backend, "s", rows(0, 3))
    saved = dict(driver.values)
    undone = logs.append(backend, "s", rows(3, 4, "undone") + rows(4, 5))
    driver.values = saved
    written = rows(3, 4, "others") + rows(4, 5) + (rows(5, 6, "x" * more) if more else b"")
    logs.append(driver.open(), "s", written)
    with pytest.raises(WriteConflictError):
        backend.read("s", after=undone)
    with logs.claimed(backend, "s") as claim, pytest.raises(WriteConflictError):
        claim.append(rows(5, 6), undone)
    assert logs.body(backend, "s", after=kept) == written


@pytest.mark.parametrize("older", [False, True])
def test_every_position_stays_valid_through_merges(older):
    backend = (stored("layout_2.json") if older else DictBlobs()).open()
    at = logs.revision(backend, "s") if older else logs.create(backend, "s", rows(0, 3))
    sizes, log, offsets = random.Random(1), rows(0, 3), {}
    with logs.claimed(backend, "s") as claim:
        for seq in range(3, 40):
            offsets[at] = len(log)
            log += (row := rows(seq, seq + 1, "x" * sizes.choice([1, 9_000, 70_000])))
            at = claim.append(row, at)
    assert all(logs.body(backend, "s", after=position) == log[offset:] for position, offset in offsets.items())
    with backend.read("s") as reader:
        assert (b"".join(reader.blocks()) == log, reader.position) == (True, at)


def test_a_writer_that_closes_after_a_restore_leaves_the_restored_session_alone():
    backend = (driver := DictBlobs()).open()
    at = logs.create(backend, "s", rows(0, 1))
    saved = dict(driver.values)
    with logs.claimed(backend, "s") as claim:
        claim.append(rows(1, 2), at)
        driver.values = dict(saved)
    assert driver.values == saved


class DistantBlobs(DictBlobs):
    """Each listing takes a round trip, on a clock that nothing else moves."""

    def __init__(self, monkeypatch, round_trip):
        super().__init__()
        self.now, self.round_trip, self.listings = 0, round_trip, 0
        monkeypatch.setattr(journal, "_FREE_LOOK_SECONDS", 0.5)  # This clock is the same on every run.
        monkeypatch.setattr(journal, "time", self)

    def monotonic(self):
        return self.now

    def list(self, prefix):
        self.now, self.listings = self.now + self.round_trip, self.listings + 1
        return super().list(prefix)


@pytest.mark.parametrize("round_trip", [0, 1])
@pytest.mark.parametrize("slow_listing", [0, 100])
def test_a_restore_that_takes_one_round_trip_stops_an_open_writer(monkeypatch, round_trip, slow_listing):
    backend = (driver := DistantBlobs(monkeypatch, round_trip)).open()
    at = logs.create(backend, "s", rows(0, 1))
    saved = dict(driver.values)
    with logs.claimed(backend, "s") as claim:
        driver.round_trip += slow_listing
        at = claim.append(rows(1, 2), at)
        driver.values, driver.now = dict(saved), driver.now + round_trip
        with pytest.raises(WriteConflictError):
            claim.append(rows(2, 3), at)
    assert driver.values == saved


def test_a_look_is_spared_only_straight_after_another_and_never_for_a_reader(monkeypatch):
    backend = (driver := DistantBlobs(monkeypatch, 1)).open()
    at = logs.create(backend, "s", rows(0, 1))
    for pause, expected in (0, 1), (1, 3):  # Without tags, a look that fetches the record lists twice.
        driver.now, driver.listings = driver.now + pause, 0
        with logs.claimed(backend, "s") as claim:
            at = claim.append(rows(1, 2), at)
        assert driver.listings == expected

    rival = DictBlobs()  # It is so near that it writes within this store's round trip.
    rival.values = driver.values
    later = logs.append(rival.open(), "s", rows(2, 3))
    with logs.claimed(backend, "s") as claim:
        claim.append(rows(3, 4), later)
    later = logs.append(rival.open(), "s", rows(4, 5))
    assert logs.revision(backend, "s") == later


def test_a_rival_within_the_round_trip_of_a_spared_look_wins(monkeypatch):
    backend = (driver := DistantBlobs(monkeypatch, 1)).open()
    at = logs.create(backend, "s", rows(0, 1))
    rival = DictBlobs()
    rival.values = driver.values
    with logs.claimed(backend, "s") as claim, pytest.raises(WriteConflictError):
        logs.append(rival.open(), "s", rows(1, 2, "rival"))
        claim.append(rows(1, 2), at)
    assert logs.body(backend, "s") == rows(0, 1) + rows(1, 2, "rival")


def test_a_staged_log_that_a_restore_removed_is_not_committed():
    backend = (driver := DictBlobs()).open()
    at = logs.create(backend, "s", rows(0, 1))
    saved = dict(driver.values)
    with logs.claimed(backend, "s") as claim, pytest.raises(WriteConflictError):
        staged = claim.stage(logs.header_line("s"), [rows(0, 5)])
        driver.values = dict(saved)
        claim.commit(logs.change(at, live=staged, discard_displaced=True))
    assert driver.values == saved


@pytest.mark.parametrize("more", [0, 300])
def test_a_store_that_stayed_open_goes_on_from_the_restored_log(s3_url, more):
    def say(writer, text):
        with writer, writer.turn() as turn:
            turn.user(text)
            turn.assistant("answer")

    def size(store):
        return sum(len(event.line) for event in store.read("a").events)

    s3 = raw_s3()
    with turnlog.open(s3_url) as service, turnlog.open(s3_url) as other:
        say(service.create("a"), "one")
        saved = {key: s3.cat(key) for key in s3.find(s3_url)}
        say(service.resume("a"), "two" * 300)
        old_end = size(service)
        s3.rm(s3.find(s3_url))
        s3.pipe(saved)
        with other.resume("a") as writer:
            writer.compact("summary")
            empty = len(writer.append("x/y", "", ignorable=True).line)
            writer.append("x/y", "x" * (old_end - size(other) - empty + more), ignorable=True)
        assert service.messages("a") == other.read("a").messages()
        say(service.resume("a"), "three")
        assert turnlog.verify(other).totals == {"ok": 1}
