"""Attachments in an object store, where a writer and a deleter have no lock to keep them apart."""

import io
from contextlib import closing
from itertools import count
from unittest.mock import patch

import pytest

from turnlog.backends import open_backend
from turnlog.backends.objects import attachments as module
from turnlog.backends.testing.attachments import add, attachments_of, content_of


@pytest.fixture
def attachments(s3_url):
    with closing(open_backend(s3_url)) as backend:
        yield attachments_of(backend)


def interrupted(number, operation, rival):
    """Run the rival just before that request of the operation. False if the operation makes fewer requests."""
    from turnlog.backends.objects.s3 import Bucket  # It needs the s3 extra.

    requests, real, ran = count(), Bucket._call, []

    def call(*arguments, **keywords):

        if next(requests) == number:
            ran.append(rival())
        return real(*arguments, **keywords)

    with patch.object(Bucket, "_call", call):
        operation()
    return bool(ran)


@pytest.mark.parametrize("first", ["writer", "deleter"])
def test_a_writer_keeps_its_content_wherever_it_meets_a_deleter(attachments, first):
    def race(number):
        content = b"%d" % number
        ref = add(attachments, "old", content)
        holds = attachments.holds("old")
        steps = [lambda: add(attachments, "new", content), lambda: attachments.release(holds)]
        has_met = interrupted(number, *(steps if first == "writer" else steps[::-1]))
        assert not has_met or content_of(attachments, ref) == content
        return has_met

    assert next(number for number in count() if not race(number)) >= 2


def test_two_deleters_of_one_content_do_not_leave_it_to_each_other(attachments):
    def race(number):
        ref = add(attachments, "a", b"%d" % number)
        attachments.hold("b", [ref])
        ours, theirs = ([hold for hold in attachments.holds(name) if hold.digest == ref.digest] for name in "ab")
        has_met = interrupted(number, lambda: attachments.release(ours), lambda: attachments.release(theirs))
        assert not has_met or content_of(attachments, ref) is None
        return has_met

    assert next(number for number in count() if not race(number)) >= 2


def test_a_reader_goes_on_in_the_generation_that_replaces_its_own(attachments, monkeypatch):
    monkeypatch.setattr(module, "_PART_BYTES", 2)
    ref = add(attachments, "s", b"abcdef")
    chunks = attachments.read(ref)
    assert next(chunks) == b"ab"
    attachments.put(ref, io.BytesIO(b"abcdef"))
    assert list(chunks) == [b"cd", b"ef"]
