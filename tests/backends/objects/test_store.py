"""The object store on S3: the conformance kit, damage, and bad settings."""

import hashlib
import json
import multiprocessing
import os
import shutil
import socket
import sys
import threading
import traceback
import tracemalloc
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.s3 import MemoryS3, intercept, raw_s3
from turnlog.backends import ForkPoint, open_backend, tail_name
from turnlog.backends.objects import layout
from turnlog.backends.testing import BlobStoreConformance, logs
from turnlog.backends.testing.logs import rows
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    CorruptLogError,
    TurnlogError,
    UnsupportedFormatError,
    WriteConflictError,
)

SECRET = "hunter2"


class TestS3(BlobStoreConformance):
    @pytest.fixture
    def location(self, s3_url):
        return s3_url

    def open_blobs(self, location, options):
        return open_backend(location, options)._files


@pytest.fixture
def backend(s3_url):
    with closing(open_backend(s3_url)) as backend:
        yield backend


def fill(backend):
    logs.create(backend, "s", rows(0, 1), header=logs.header_line("s", 0))
    logs.replace(backend, "s", rows(0, 2), tails=(b"torn",), fork=ForkPoint("p", 1), notes=b"notes")
    logs.append(backend, "s", rows(2, 3))


def everything(backend):
    return logs.body(backend, "s"), logs.backup_bodies(backend, "s"), backend.read_tail("s", tail_name(b"torn"))


FILLED = (rows(0, 3), [rows(0, 1)], b"torn")


@pytest.mark.slow
@pytest.mark.usefixtures("eager_pruning")
def test_every_missing_or_damaged_object_is_noticed():
    server = MemoryS3()
    fill(server.open())
    sound = server.session_objects()
    assert len(sound) == 6
    for key, content in sound.items():
        flips = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(len(content))]
        others = [other for other in sound.values() if other != content]
        for damaged in (None, content[:-2], content + b"\0", *others, *flips * ("json" not in key)):
            server.objects = {name: data for name, data in (sound | {key: damaged}).items() if data is not None}
            try:
                assert everything(server.open()) == FILLED
                assert key.endswith(".seen") or damaged in flips  # A few bits of a zstd frame mean nothing.
            except CorruptLogError as error:
                assert key.removeprefix("store/") in error.reason


@pytest.mark.parametrize("content", [None, b"garbage"])
def test_a_session_whose_record_is_lost_is_listed_as_malformed_and_can_be_deleted(backend, s3_url, content):
    logs.create(backend, "a/b", rows(0, 1))
    s3, record = raw_s3(), f"{s3_url}/journal/a%2Fb/000000000001"
    s3.pipe_file(record, content) if content else s3.rm_file(record)
    assert [(entry.id, entry.inspection.status) for entry in backend.list()] == [("a/b", "malformed")]
    with pytest.raises(CorruptLogError):
        logs.append(backend, "a/b", rows(1, 2))
    logs.delete(backend, "a/b")
    assert (logs.ids(backend), s3.find(f"{s3_url}/data")) == ([], [])


def test_a_store_as_layout_1_wrote_it_still_reads():
    server = MemoryS3()
    stored = json.loads((Path(__file__).parents[1] / "test_objects_layout_1.json").read_text())
    server.objects = {key: bytes.fromhex(content) for key, content in stored.items()}
    entry = server.open().stat("s")
    assert (everything(server.open()), entry.fork, entry.notes) == (FILLED, ForkPoint("p", 1), b"notes")
    assert [layout.key_of(name) for name in ("a.b/é~\ud83d", "x" * 201)] == [
        "a%2Eb%2F%C3%A9~%ED%A0%BD",
        f"{'x' * 100}.{hashlib.sha256(b'x' * 201).hexdigest()}",
    ]


def test_a_store_with_labels_and_a_checkpoint_as_layout_2_wrote_it_still_reads():
    server = MemoryS3()
    stored = json.loads(Path(__file__).with_name("layout_2.json").read_text())
    server.objects = {key: bytes.fromhex(content) for key, content in stored.items()}
    backend = server.open()
    assert (everything(backend), backend.checkpoints.load("s")) == (FILLED, b"checkpoint")
    assert backend.stat("s").labels == {"user": "7", "title": "é"}


def test_a_store_with_checksummed_positions_as_layout_3_wrote_it_still_reads():
    server = MemoryS3()
    stored = json.loads(Path(__file__).with_name("layout_3.json").read_text())
    server.objects = {key: bytes.fromhex(content) for key, content in stored.items()}
    backend = server.open()
    assert everything(backend) == FILLED
    position = backend.checkpoints.load("s").decode()
    assert (position.count(":"), logs.body(backend, "s", after=position)) == (2, rows(1, 3))


def test_the_first_write_raises_layout_1_since_a_turnlog_that_knows_only_that_would_drop_labels():
    server = MemoryS3()
    stored = json.loads((Path(__file__).parents[1] / "test_objects_layout_1.json").read_text())
    server.objects = {key: bytes.fromhex(content) for key, content in stored.items()}
    backend = server.open()
    assert everything(backend) == FILLED
    assert server.objects["store/turnlog-store.json"] == b'{"layout":1}\n'
    backend.labels.change("s", {"user": "7"})
    assert server.objects["store/turnlog-store.json"] == b'{"layout":2}\n'
    assert (everything(server.open()), server.open().stat("s").labels) == (FILLED, {"user": "7"})


@pytest.mark.parametrize("rival", [logs.delete, logs.replace])
def test_a_checkpoint_that_arrives_after_its_log_has_gone_does_not_stay(rival):
    server = MemoryS3()
    at = logs.create(backend := server.open(), "s", rows(0, 1))
    with logs.claimed(backend, "s") as claim:
        rival(server.open(), "s")
        claim.save_checkpoint(at, 1, b"late")
        with pytest.raises(WriteConflictError):
            claim.delete()
    assert b"late" not in server.objects.values()


def test_a_newer_layout_is_refused_and_left_alone(backend, s3_url):
    raw_s3().pipe_file(f"{s3_url}/turnlog-store.json", b'{"layout":4,"more":true}')
    for use in (backend.list, lambda: logs.create(backend, "s")):
        with pytest.raises(UnsupportedFormatError, match=r"layout 4.*up to 3.*Upgrade"):
            use()
    assert len(raw_s3().find(s3_url)) == 1


def test_a_listing_goes_past_one_page_and_never_into_a_neighbouring_prefix(backend, s3_url):
    with closing(open_backend(f"{s3_url}2/")) as neighbour:
        logs.create(neighbour, "other")
    for session_id in ("a", "a-b", "b"):
        logs.create(backend, session_id)
    call = backend._files.fs.call_s3
    intercept(backend, lambda send, method, request: call(method, **request, MaxKeys=1) if "list" in method else send())
    assert logs.ids(backend) == ["a", "a-b", "b"]


def test_a_downloaded_store_can_be_read_but_not_written(backend, s3_url, tmp_path):
    fill(backend)
    raw_s3().get(s3_url, str(tmp_path / "copy"), recursive=True)
    copy = open_backend(f"zip://::{shutil.make_archive(tmp_path / 'a', 'zip', tmp_path / 'copy')}")
    assert (logs.ids(copy), everything(copy)) == (["s"], FILLED)
    with pytest.raises(ConfigError, match="read-only"):
        logs.append(copy, "s", rows(3, 4))


def test_a_filesystem_whose_create_is_not_known_to_be_atomic_is_not_written_to(tmp_path):
    with pytest.raises(ConfigError, match="atomic"):
        logs.create(open_backend(f"local://{tmp_path}/store"), "s")
    assert list(tmp_path.iterdir()) == []


def test_a_listing_in_no_order_gives_each_session_once_as_it_is_now():
    server = MemoryS3()
    backend = server.open()
    for session_id in "abcdef":
        at = logs.create(backend, session_id)
        unreleased = backend.claim(session_id)
        for seq in range(5):
            at = unreleased.append(rows(seq, seq + 1), at)
    listed = [found["Key"] for found in server.list_objects_v2("store/journal/")["Contents"]]
    assert listed != sorted(listed)
    assert sorted(backend.list(), key=lambda entry: entry.id) == [backend.stat(name) for name in "abcdef"]


def test_a_store_that_has_vanished_does_not_pass_for_an_empty_one():
    server = MemoryS3()
    logs.create(backend := server.open(), "s")
    server.objects.clear()
    with pytest.raises(ConfigError, match="no longer there"):
        backend.list()


def test_a_missing_bucket_is_a_store_that_does_not_exist(s3_url):
    with closing(open_backend("s3://no-such-bucket/store")) as backend:
        assert not backend.exists()
        with pytest.raises(ConfigError, match="no store"):
            backend.list()
        with pytest.raises(ConfigError, match="bucket does not exist"):
            logs.create(backend, "s")


def failure_of(url, options):
    """The error from listing, once it is known to print without the secret."""
    with pytest.raises(TurnlogError) as caught, closing(open_backend(url, options)) as backend:
        backend.list()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return caught.value


def test_an_unreachable_server_is_one_clear_error(s3_url):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        error = failure_of(s3_url, {"endpoint_url": endpoint, "key": "dummy", "secret": SECRET})
    assert (type(error), error.location) == (BackendError, s3_url)
    assert "cannot be reached" in error.reason


def test_wrong_credentials_are_one_clear_error(s3_url):
    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = f"<Error><Code>SignatureDoesNotMatch</Code><Message>Not {SECRET}</Message></Error>".encode()
            self.send_response(403)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            error = failure_of(s3_url, {"endpoint_url": endpoint, "key": "dummy", "secret": SECRET})
        finally:
            server.shutdown()
    assert type(error) is ConfigError
    assert "Check the credentials" in error.reason


@pytest.mark.parametrize(
    ("url", "options", "reason"),
    [
        (f"s3://key:{SECRET}@bucket/store", {}, "Credentials go in"),
        (f"s3://key:a/{SECRET}@bucket/store", {}, "Credentials go in"),
        ("s3://", {}, "s3://BUCKET/PREFIX"),
        ("s3://no good/store", {}, "Invalid bucket name"),
        ("s3://bucket/store", {"secert": SECRET}, "secert"),
        ("s3://bucket/store", {"config_kwargs": 1}, "options"),
        ("s3://bucket/store", {"profile": "absent"}, "absent"),
    ],
)
def test_bad_settings_are_config_errors(s3_url, url, options, reason):
    error = failure_of(url, options)
    assert type(error) is ConfigError
    assert reason in error.reason


def test_missing_credentials_are_a_config_error(s3_url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no usable credentials" in failure_of(s3_url, {}).reason


def test_a_missing_s3fs_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules, "turnlog.backends.objects.s3", raising=False)
    with pytest.raises(ConfigError, match=r"pip install 'turnlog\[s3\]'"):
        open_backend("s3://bucket/store")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_and_its_parent_can_both_use_the_backend(backend):
    logs.create(backend, "s")
    child = multiprocessing.get_context("fork").Process(target=logs.append, args=(backend, "s", rows(0, 1)))
    child.start()
    child.join(30)
    child.kill()
    logs.append(backend, "s", rows(1, 2))
    assert logs.body(backend, "s") == rows(0, 2)


def test_memory_does_not_grow_with_the_log(backend):
    block = rows(0, 1, "x" * (1 << 20))
    logs.create(backend, "warm-up")
    tracemalloc.start()
    try:
        logs.create(backend, "s", *[block] * 100)
        with backend.read("s") as reader:
            assert sum(map(len, reader.blocks())) == 100 * len(block)
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()
