"""An attachment that cannot be stored whole leaves no part and no hold behind, on any backend."""

import io

import pytest

import turnlog
from tests.support.attachments import add_turn
from turnlog.backends.testing.attachments import attachments_of
from turnlog.core.attachments.content import pending_holder

CONTENT = b"0123456789" * 1_000_000  # More than one part of an object store.


class BreaksOff(io.BytesIO):
    def read(self, size=-1):
        if self.tell() or size < 0:
            raise turnlog.BackendError("no more room")
        return super().read(size)


def break_puts(store, patch, meanwhile=lambda attachments, ref: None):
    kind = type(attachments_of(store._backend))
    put = kind.put

    def failing(self, ref, content):
        meanwhile(self, ref)
        put(self, ref, BreaksOff(content.read()))

    patch.setattr(kind, "put", failing)


def leftovers(store):
    """The holds in the store. Its contents go with their last hold, as the conformance kit checks."""
    return attachments_of(store._backend).abandoned([], before=float("inf"))


@pytest.mark.parametrize("way", ["attach", "copy"])
def test_nothing_is_left_and_the_next_try_works(any_store, tmp_path, monkeypatch, way):
    with turnlog.open(tmp_path / "source") as source:
        (block,) = add_turn(source, "copied", 1, CONTENT)
        any_store.create("s").close()
        with monkeypatch.context() as patch:
            break_puts(any_store, patch)
            if way == "attach":
                with pytest.raises(turnlog.BackendError, match="no more room"):
                    any_store.attach("s", CONTENT)
            else:
                assert not turnlog.copy(source, any_store).ok
        assert not leftovers(any_store)
        assert turnlog.copy(source, any_store).ok
        assert any_store.read_attachment(block) == CONTENT


def test_a_second_call_that_is_storing_the_same_content_keeps_its_hold(any_store, monkeypatch):
    any_store.create("s").close()
    break_puts(any_store, monkeypatch, lambda attachments, ref: attachments.hold(pending_holder("s"), [ref]))
    with pytest.raises(turnlog.BackendError, match="no more room"):
        any_store.attach("s", CONTENT)
    assert len(leftovers(any_store)) == 1
