"""The checks for a backend that keeps attachments."""

import hashlib
import io
import random
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

import pytest

from turnlog.backends.attachments import Hold, WritableAttachments
from turnlog.backends.contract import Backend, create_store
from turnlog.backends.testing.logs import create, delete, ids
from turnlog.backends.testing.processes import writer_process
from turnlog.backends.testing.subject import Subject
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import AttachmentNotFoundError
from turnlog.format.limits import MIB


def attachments_of(backend: Backend) -> WritableAttachments:
    """The backend's attachments. Its store is made if need be."""
    create_store(backend)
    attachments = backend.attachments
    assert isinstance(attachments, WritableAttachments)
    return attachments


def ref_to(content: bytes, file_name: str | None = None) -> AttachmentRef:
    """The reference that a log would have to this content."""
    return AttachmentRef(hashlib.sha256(content).hexdigest(), file_name)


def add(attachments: WritableAttachments, session_id: str, content: bytes, name: str | None = None) -> AttachmentRef:
    """Do as a writer does: take a hold, and store the content if that is asked for."""
    ref = ref_to(content, name)
    if attachments.hold(session_id, [ref]):
        attachments.put(ref, io.BytesIO(content))
    return ref


def content_of(attachments: WritableAttachments, ref: AttachmentRef) -> bytes | None:
    """All of a content, or None if it is missing."""
    try:
        return b"".join(attachments.read(ref))
    except AttachmentNotFoundError:
        return None


def numbered_content(number: int) -> bytes:
    """A content of a few chunks that differs for each number."""
    return b"%08d" % number * (MIB // 3)


def keep_adding(backend: Backend) -> None:
    """The job of a writer process. It prints each content's number once that is stored."""
    attachments = attachments_of(backend)
    for number in count():
        add(attachments, "s", numbered_content(number))
        print(number, flush=True)


class InProcessAttachmentConformance(Subject):
    """All of `AttachmentConformance` but its test across processes."""

    @pytest.fixture
    def attachments(self, backend: Backend) -> WritableAttachments:
        return attachments_of(backend)

    @pytest.mark.parametrize("size", [0, 1, MIB, 17 * MIB + 1])
    def test_a_content_comes_back_whole_and_in_chunks(
        self, attachments: WritableAttachments, other: Backend, size: int
    ) -> None:
        content = random.Random(size).randbytes(size)
        ref = add(attachments, "s", content)
        chunks = list(attachments_of(other).read(ref))
        assert hashlib.sha256(b"".join(chunks)).hexdigest() == ref.digest
        assert max(map(len, chunks), default=0) <= 8 * MIB

    def test_only_what_is_missing_is_asked_for(self, attachments: WritableAttachments) -> None:
        assert attachments.is_empty()
        stored, missing = add(attachments, "a", b"stored"), ref_to(b"missing")
        assert attachments.hold("b", [stored, missing]) == [missing]
        assert attachments.stored([stored, missing]) == {stored.digest}
        assert content_of(attachments, missing) is None
        assert not attachments.is_empty()

    @pytest.mark.parametrize("name", ["a.pdf", "", "..", "../../up", "a\\b", "C:x", "é\ud83d", "a\0b", "n" * 300])
    def test_an_image_can_also_be_a_file_of_any_name(self, attachments: WritableAttachments, name: str) -> None:
        image, file = add(attachments, "a", b"both"), ref_to(b"both", name)
        assert attachments.hold("b", [file]) == []
        assert content_of(attachments, image) == content_of(attachments, file) == b"both"
        attachments.release([*attachments.holds("a"), *attachments.holds("b")])
        assert content_of(attachments, image) is content_of(attachments, file) is None

    def test_attachments_are_not_sessions(self, backend: Backend, attachments: WritableAttachments) -> None:
        add(attachments, "s", b"x", "session.v4.jsonl")
        assert backend.exists()
        assert ids(backend) == []
        create(backend, "v1")
        assert ids(backend) == ["v1"]

    def test_putting_again_replaces_a_damaged_content(self, attachments: WritableAttachments) -> None:
        refs = [ref_to(b"sound"), ref_to(b"sound", "a.txt")]
        attachments.hold("s", refs)
        for ref in refs:
            attachments.put(ref, io.BytesIO(b"damaged" * MIB))
        attachments.put(refs[0], io.BytesIO(b"sound"))
        assert [content_of(attachments, ref) for ref in refs] == [b"sound", b"sound"]

    @pytest.mark.parametrize("second", ["b", "A", "../a", "\ud83d\0", "a" * 3000], ids=range(5))
    def test_a_content_goes_with_its_last_hold(self, attachments: WritableAttachments, second: str) -> None:
        shared, own = add(attachments, "a", b"shared"), add(attachments, "a", b"own")
        add(attachments, second, b"shared")
        attachments.release(attachments.holds("a"))
        assert (content_of(attachments, shared), content_of(attachments, own)) == (b"shared", None)
        assert not attachments.holds("a")
        assert [hold.digest for hold in attachments.holds(second)] == [shared.digest]
        attachments.release(attachments.holds(second))
        assert attachments.stored([shared, own]) == set()

    def test_holds_outlast_their_session(self, backend: Backend, attachments: WritableAttachments) -> None:
        create(backend, "s")
        ref = add(attachments, "s", b"x")
        delete(backend, "s")
        assert [hold.digest for hold in attachments.holds("s")] == [ref.digest]

    def test_a_kept_content_stays_without_a_hold(self, attachments: WritableAttachments) -> None:
        ref = add(attachments, "s", b"x")
        attachments.release(attachments.holds("s"), keep=[ref.digest])
        assert (content_of(attachments, ref), list(attachments.holds("s"))) == (b"x", [])
        assert not attachments.is_empty()

    def test_a_hold_that_was_never_recorded_frees_only_its_own_content(self, attachments: WritableAttachments) -> None:
        unheld, held = add(attachments, "a", b"unheld"), add(attachments, "b", b"held")
        attachments.release(attachments.holds("a"), keep=[unheld.digest])
        attachments.release([Hold(unheld.digest, ""), Hold(held.digest, "")])
        assert attachments.stored([unheld, held]) == {held.digest}
        assert len(attachments.holds("b")) == 1

    def test_releasing_does_not_undo_a_later_hold_of_the_same_session(self, attachments: WritableAttachments) -> None:
        ref = add(attachments, "s", b"x")
        earlier = attachments.holds("s")
        attachments.hold("s", [ref])
        attachments.release(earlier)
        attachments.release(earlier)
        assert content_of(attachments, ref) == b"x"

    def test_only_old_holds_of_absent_sessions_are_abandoned(self, attachments: WritableAttachments) -> None:
        add(attachments, "present", b"1")
        add(attachments, "absent", b"2")
        assert not attachments.abandoned(["present"], time.time() - 3600)
        assert list(attachments.abandoned(["present"], time.time() + 3600)) == list(attachments.holds("absent"))

    def test_a_writer_beside_a_deleter_keeps_its_content(
        self, attachments: WritableAttachments, other: Backend
    ) -> None:
        start, deleter = threading.Barrier(2, timeout=60), attachments_of(other)

        def release(session_id: str) -> None:
            holds = deleter.holds(session_id)
            start.wait()
            deleter.release(holds)

        with ThreadPoolExecutor(1) as pool:
            for number in range(20):
                content = b"%d" % number
                add(attachments, "old", content)
                released = pool.submit(release, "old")
                start.wait()
                time.sleep(number**2 / 10_000)  # So that the writer meets the deleter at different steps.
                ref = add(attachments, "new", content)
                released.result()
                assert content_of(attachments, ref) == content

    def test_two_writers_may_store_one_content(self, attachments: WritableAttachments, other: Backend) -> None:
        content = numbered_content(0)
        with ThreadPoolExecutor(2) as pool:
            refs = set(pool.map(add, [attachments, attachments_of(other)], "ab", [content, content]))
        assert [content_of(attachments, ref) == content for ref in refs] == [True]


class AttachmentConformance(InProcessAttachmentConformance):
    """Add it if `Backend.attachments` gives `WritableAttachments`."""

    def test_a_killed_writer_leaves_each_content_whole_or_missing(
        self, attachments: WritableAttachments, location: str, options: Mapping[str, Any]
    ) -> None:
        with writer_process(location, options) as writer:
            assert writer.hear() == "ready"
            writer.tell((keep_adding,))
            reported = [writer.hear()]
            time.sleep(0.015)
            reported += writer.kill()
        contents = [numbered_content(number) for number in range(len(reported) + 1)]
        assert all(content_of(attachments, ref_to(content)) == content for content in contents[:-1])
        assert content_of(attachments, ref_to(contents[-1])) in (None, contents[-1])
        assert content_of(attachments, add(attachments, "s", contents[-1])) == contents[-1]
