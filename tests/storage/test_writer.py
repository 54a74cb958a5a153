"""A writer that is interrupted, or overtaken by a rival."""

import pytest

import turnlog
from tests.support.logs import (
    note,
    plant,
    statuses,
    turn,
)
from tests.support.meanwhile import just_before
from turnlog.backends import osfiles


def test_a_batch_that_ctrl_c_interrupts_stays_since_a_mirror_may_have_it(folder, store):
    def copy_and_interrupt():
        turnlog.copy(folder, store)
        raise KeyboardInterrupt

    with folder.create("s") as writer:
        with just_before(osfiles, "sync", copy_and_interrupt), pytest.raises(KeyboardInterrupt):
            writer.extend([note("interrupted")])
        writer.extend([note("next")])
    assert statuses(turnlog.copy(folder, store)) == {"s": "updated"}
    assert [event.data for event in store.read("s").events] == ["interrupted", "next"]


def test_after_ctrl_c_a_writer_does_not_take_a_rivals_batch_for_its_own(s3_url):
    def lose_the_place_and_be_interrupted():
        rival.append("s", [note("them")], at=0)
        raise KeyboardInterrupt

    with turnlog.open(s3_url) as store, turnlog.open(s3_url) as rival, store.create("s") as writer:
        with (
            just_before(type(writer._log.claim), "append", lose_the_place_and_be_interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            writer.extend([note("ours")])
        with pytest.raises(turnlog.WriteConflictError):
            writer.extend([note("next")])
        assert [event.data for event in store.read("s").events] == ["them"]


@pytest.mark.parametrize("length", [0, 5])
def test_a_turn_on_a_session_that_a_rival_has_begun_again_is_a_conflict(s3_url, length):
    with turnlog.open(s3_url) as store:
        plant(store, "s", 4, turn(1))
        writer = store.resume("s")
        store.delete("s")
        store.create("s").extend([note("new")] * length)
        with pytest.raises(turnlog.WriteConflictError), writer.turn(system="Be brief."):
            pass


@pytest.mark.parametrize("setback", ["refused", "interrupted"])
def test_a_writer_that_recovers_does_not_go_on_in_a_rivals_log_of_the_same_length(s3_url, setback):
    def interrupt():
        raise KeyboardInterrupt

    with turnlog.open(s3_url) as store, store.create("s", created_at=1) as writer:
        writer.extend([note("ours")])
        if setback == "refused":
            with pytest.raises(turnlog.InvalidEventError):
                writer.extend(turn(7))
        else:
            with just_before(type(writer._log.claim), "append", interrupt), pytest.raises(KeyboardInterrupt):
                writer.extend([note("lost")])
        with turnlog.open(s3_url) as rival:
            rival.delete("s")
            rival.create("s", created_at=1).extend([note("theirs")])
        with pytest.raises(turnlog.WriteConflictError):
            writer.extend([note("next")])
        assert [event.data for event in store.read("s").events] == ["theirs"]


def test_a_closed_writer_stores_no_attachment(store):
    writer = store.create("s")
    writer.close()
    with pytest.raises(turnlog.BackendError, match="closed"):
        writer.attach(b"content")
