"""The five methods of a `BlobStore`, one by one. A fault is easier to find here than in the backend built on them."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import pytest

from turnlog.backends.blobs import BlobStore
from turnlog.backends.objects import layout
from turnlog.backends.objects.blobs import concurrently
from turnlog.backends.registry import open_driver
from turnlog.backends.testing.subject import Subject

_LARGEST = 8 << 20
_AWKWARD_KEYS = ["a/%2F%2E", "a/.hidden", "a/Case", "a/case", "a/x.y-z_~", f"a/{'k' * 200}/1", "a/.b/1"]


def _keys(blobs: BlobStore, prefix: str) -> list[str]:
    return sorted(blob.key for blob in blobs.list(prefix))


class BlobChecks(Subject):
    """Tests of the driver itself, and `plant` and `damage` for the rest of the kit."""

    locks = False

    @pytest.fixture(autouse=True)
    def blobs(self, location: str, options: Mapping[str, Any]) -> Iterator[BlobStore]:
        """The driver under test."""
        with closing(self.open_blobs(location, options)) as self._blobs:
            yield self._blobs

    def open_blobs(self, location: str, options: Mapping[str, Any]) -> BlobStore:
        """Open the driver through its entry point."""
        driver = open_driver(location, options)
        assert isinstance(driver, BlobStore), f"the entry point of {location} gives no BlobStore"
        return driver

    def plant(self, location: str, session_id: str, version: int, header_line: bytes, body: bytes) -> None:
        log = layout.Log("planted", version, header_line, 0.0, (layout.Segment("planted", len(body), len(body)),))
        record = layout.Record(session_id.encode(), 1, ("nonce",), layout.State(log))
        self._blobs.put(f"{layout.DATA}/{session_id}/planted", body)
        self._blobs.put(f"{layout.JOURNALS}/{session_id}/{layout.record_name(1)}", layout.encode_record(record))

    def damage(self, location: str, session_id: str) -> None:
        key = max(self._blobs.list(f"{layout.DATA}/{session_id}/"), key=lambda blob: blob.size).key
        content = bytearray(self._blobs.get(key) or b"")
        content[len(content) // 2] ^= 1
        self._blobs.put(key, bytes(content))

    def test_driver_has_no_blobs_at_first(self, blobs: BlobStore) -> None:
        assert (blobs.get("a/1"), _keys(blobs, ""), _keys(blobs, "a/")) == (None, [], [])

    @pytest.mark.parametrize("size", [0, 256, _LARGEST])
    def test_driver_gives_a_value_back_and_lists_its_size_and_time(self, blobs: BlobStore, size: int) -> None:
        data = bytes(range(256)) * (size // 256)
        assert blobs.create("a/1", data) is True
        stored = blobs.get("a/1")
        assert (type(stored), hash(stored)) == (bytes, hash(data))
        [blob] = blobs.list("a/")
        assert (blob.key, blob.size) == ("a/1", size)
        assert abs(blob.modified - time.time()) < 600, "`modified` is in seconds since the epoch"

    def test_driver_replaces_a_value_in_put_but_not_in_create(self, blobs: BlobStore) -> None:
        blobs.put("a/1", b"first")
        assert (blobs.create("a/1", b"second"), blobs.get("a/1")) == (False, b"first")
        blobs.put("a/1", b"3")
        assert (blobs.get("a/1"), [blob.size for blob in blobs.list("a/")]) == (b"3", [1])

    def test_driver_lists_whole_keys_at_every_depth_and_no_others(self, blobs: BlobStore) -> None:
        keys = [*_AWKWARD_KEYS, "ab/1", "a-b/1", "top"]
        assert all(blobs.create(key, key.encode()) for key in keys)
        assert (_keys(blobs, ""), _keys(blobs, "a/")) == (sorted(keys), sorted(_AWKWARD_KEYS))
        assert [blobs.get(key) for key in keys] == [key.encode() for key in keys]

    def test_driver_removes_keys_and_passes_over_missing_ones(self, blobs: BlobStore) -> None:
        for key in ("a/1", "a/2", "a/3"):
            blobs.create(key, b"old")
        blobs.remove(["a/1", "missing/1", "a/missing", "a/2"])
        assert (_keys(blobs, ""), blobs.get("a/1"), blobs.create("a/1", b"new")) == (["a/3"], None, True)

    def test_driver_lets_exactly_one_of_racing_creates_store_its_value(self, blobs: BlobStore) -> None:
        values = [b"%d" % number * 10_000 for number in range(8)]
        start = threading.Barrier(len(values))

        def create(attempt: tuple[str, bytes]) -> bool:
            start.wait(60)
            return blobs.create(*attempt)

        for key in (f"race/{number}/1" for number in range(10)):
            created = concurrently(create, [(key, value) for value in values])
            assert created.count(True) == 1
            assert blobs.get(key) == values[created.index(True)]

    def test_driver_shows_a_reader_beside_a_writer_whole_values_and_never_a_gap(self, blobs: BlobStore) -> None:
        value, done = b"x" * 100_000, threading.Event()
        blobs.create("a/0", value)
        blobs.put("b/1", value)

        def write() -> None:
            deadline = time.monotonic() + 2
            try:
                for number in range(500):
                    blobs.create(f"a/{number + 1}", value)
                    blobs.remove([f"a/{number}"])
                    blobs.put("b/1", value)
                    if time.monotonic() > deadline:
                        break
            finally:
                done.set()

        def read() -> None:
            while not done.is_set():
                sizes = {blob.size for blob in blobs.list("a/")}
                assert sizes, "a listing missed both the new key and the one that was removed after it was created"
                assert sizes == {len(value)}, "a listing showed a value before it was whole"
                assert len(blobs.get("b/1") or b"") == len(value), "`get` saw a `put` that was half done"

        concurrently(lambda job: job(), [write, read, read])
