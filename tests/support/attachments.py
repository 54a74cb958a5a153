"""Images, and logs that refer to them, for the tests of attachments."""

import hashlib
import io

from PIL import Image

from tests.support.logs import text, turn
from turnlog.backends.testing.attachments import attachments_of, content_of, ref_to


def png(shade, size=(8, 6)):
    """A small image that differs for each shade from 0 to 255."""
    file = io.BytesIO()
    Image.new("RGB", size, (shade, 0, 255 - shade)).save(file, "PNG")
    return file.getvalue()


def image_block(content):
    """The block that refers to an image from `png`, whether or not it is stored anywhere."""
    attachment = {"attachmentId": f"sha256:{hashlib.sha256(content).hexdigest()}", "bytes": len(content)}
    return {"type": "image", "attachment": attachment | {"mediaType": "image/png", "width": 8, "height": 6}}


def turn_with(number, *blocks, version=4):
    """A turn whose user message has these blocks."""
    events = turn(number, version=version)
    next(event for event in events if event["type"] == "user/message")["data"]["content"] = [*text("See."), *blocks]
    return events


def add_turn(store, session_id, number, *contents):
    """Attach the contents, and append a turn that refers to them. The first turn creates the session."""
    with store.create(session_id, cwd="/work") if number == 1 else store.resume(session_id) as writer:
        blocks = [writer.attach(content) for content in contents]
        writer.extend(turn_with(number, *blocks))
    return blocks


def put_unheld(store, content, stored_as=None):
    """Store a content without a hold, as the harness does. With `stored_as`, those bytes are stored in its place."""
    attachments, ref = attachments_of(store._backend), ref_to(content)
    attachments.hold("nobody", [ref])
    attachments.put(ref, io.BytesIO(content if stored_as is None else stored_as))
    attachments.release(attachments.holds("nobody"), keep=[ref.digest])


def has(store, *contents):
    """Whether the store has each of these images, whole."""
    return [content_of(store._backend.attachments, ref_to(content)) == content for content in contents]
