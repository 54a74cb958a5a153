"""Adding an attachment, reading it back, and verifying it."""

import asyncio
import hashlib
import io
import tracemalloc

import pytest

import turnlog
import turnlog.aio
from tests.support.attachments import add_turn, image_block, png, put_unheld, turn_with
from tests.support.logs import plant
from turnlog.core.attachments import content
from turnlog.format.limits import MIB

RED, BLUE = png(255), png(0)


def test_an_image_is_attached_put_in_a_message_and_read_back(any_store):
    with any_store.create("s") as writer, writer.turn() as turn:
        turn.user([{"type": "text", "text": "What is this?"}, writer.attach(RED)])
    with turnlog.open(any_store.settings.url) as again:
        block = again.read("s").messages()[-1]["content"][1]
        assert block == image_block(RED)
        assert again.read_attachment(block) == RED
        assert turnlog.verify(again).totals == {"ok": 1}


def test_bytes_a_path_and_an_open_file_can_be_attached(store, tmp_path):
    store.create("s").close()
    (path := tmp_path / "notes.txt").write_bytes(b"hello")
    members = {"attachmentId": f"sha256:{hashlib.sha256(b'hello').hexdigest()}", "bytes": 5, "name": "notes.txt"}
    block = {"type": "file", "attachment": members}
    assert store.attach("s", path) == store.attach("s", b"hello", name="notes.txt") == block
    assert store.attach("s", io.BytesIO(b"hello"), name="C:\\Users\\ann\\notes.txt") == block
    assert store.read_attachment(block) == b"hello"
    assert store.attach("s", RED, as_file=True)["type"] == "file"
    assert store.attach("s", RED, name="red.png")["attachment"]["name"] == "red.png"


@pytest.mark.parametrize(
    ("given", "kept"), [("../..", "file"), ("a\0b:c", "a_b_c"), ("é" * 200, "é" * 127), ("", "file"), ("x\ud83d", "x_")]
)
def test_a_name_is_made_safe_for_any_file_system(store, given, kept):
    store.create("s").close()
    block = store.attach("s", b"hello", name=given)
    assert (block["attachment"]["name"], store.read_attachment(block)) == (kept, b"hello")


def test_bad_input_is_refused_clearly(store, tmp_path, monkeypatch):
    store.create("s").close()
    for unfit in ("photo.png", io.StringIO("text"), None):
        with pytest.raises(turnlog.InvalidEventError, match="cannot be attached"):
            store.attach("s", unfit)
    with pytest.raises(turnlog.BackendError, match="No such file"):
        store.attach("s", tmp_path / "absent.png")
    with pytest.raises(turnlog.SessionNotFoundError):
        store.attach("absent", RED)
    with pytest.raises(turnlog.AttachmentNotFoundError, match="not an image or file block"):
        store.read_attachment({"type": "text", "text": "hi"})
    monkeypatch.setattr(content, "MAX_ATTACHMENT_BYTES", MIB)
    with pytest.raises(turnlog.UnsupportedFormatError, match="limit of 1 MiB"):
        store.attach("s", bytes(MIB + 1))
    assert store._backend.attachments.is_empty()


@pytest.mark.slow
def test_a_large_file_is_never_held_in_memory(store, tmp_path):
    store.create("s").close()
    with open(path := tmp_path / "large", "wb") as file:
        file.truncate(64 * MIB)
    tracemalloc.start()
    try:
        size = sum(map(len, store.stream_attachment(store.attach("s", path))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 64 * MIB
    assert peak < 24 * MIB


def test_verify_names_what_is_missing_or_damaged(any_store):
    add_turn(any_store, "sound", 1, png(9))
    plant(any_store, "missing", 4, turn_with(1, image_block(RED)))
    plant(any_store, "damaged", 0, turn_with(1, image_block(BLUE), version=0))
    put_unheld(any_store, BLUE, stored_as=BLUE[:-1])
    report = turnlog.verify(any_store)
    assert [outcome.status for outcome in report] == ["incomplete", "incomplete", "ok"]
    assert not report.ok
    assert f"{image_block(RED)['attachment']['attachmentId']} is missing" in report["missing"].reason
    assert f"{image_block(BLUE)['attachment']['attachmentId']} is damaged" in report["damaged"].reason
    with pytest.raises(turnlog.AttachmentNotFoundError):
        any_store.read_attachment(image_block(RED))
    with pytest.raises(turnlog.CorruptLogError, match="does not match its hash"):
        any_store.read_attachment(image_block(BLUE))

    any_store.attach("missing", RED)
    any_store.attach("damaged", BLUE)
    assert turnlog.verify(any_store).ok


def test_asyncio_has_the_same_calls(location):
    async def main():
        async with turnlog.aio.open(location) as store, store.create("s") as writer:
            blocks = [await writer.attach(RED), await store.attach("s", bytes(3 * MIB))]
            return await store.read_attachment(blocks[0]), [chunk async for chunk in store.stream_attachment(blocks[1])]

    assert asyncio.run(main()) == (RED, [bytes(MIB)] * 3)
