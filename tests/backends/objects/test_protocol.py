"""The object store's protocol, request by request: rivals, lost replies, failures and dead writers."""

from contextlib import closing, suppress
from itertools import count

import pytest

from tests.support.s3 import MemoryS3, intercept, refusal, stop_intercepting
from turnlog.backends import open_backend
from turnlog.backends.objects.journal import NONCES_KEPT
from turnlog.backends.objects.segments import RECENT_BYTES
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import body, change, claimed, header_line, revision, rows
from turnlog.format.errors import (
    BackendError,
    SessionExistsError,
    SessionNotFoundError,
    TurnlogError,
    WriteConflictError,
)

ROW = rows(5, 6)
SPILLING_ROW = rows(5, 6, "x" * RECENT_BYTES)

# Each takes a claim and the session's entry from before.
WRITES = {
    "create": lambda claim, entry: claim.commit(change(None, live=claim.stage(header_line("s"), [ROW]))),
    "append": lambda claim, entry: claim.append(ROW, entry.live.revision),
    "append and merge": lambda claim, entry: claim.append(SPILLING_ROW, entry.live.revision),
    "replace": lambda claim, entry: claim.commit(
        change(entry.live.revision, live=claim.stage(header_line("s"), [ROW]), tails=(b"torn",), drop=entry.backups)
    ),
    "roll back": lambda claim, entry: claim.commit(change(entry.live.revision, live=entry.backups[0])),
    "delete": lambda claim, entry: claim.delete(),
}


def append_many(backend, number=40, session_id="s"):
    """Enough, by default, for the records that were there before to be pruned."""
    with claimed(backend, session_id) as claim:
        at = revision(backend, session_id)
        for _ in range(number):
            at = claim.append(ROW, at)


def delete_and_recreate(backend):
    with suppress(SessionNotFoundError):
        logs.delete(backend, "s")
    logs.create(backend, "s", rows(0, 1, "again"))


RIVALS = {
    "appends the same rows": lambda backend: logs.append(backend, "s", ROW),
    "appends many": append_many,
    "merges": lambda backend: logs.append(backend, "s", SPILLING_ROW),
    "replaces": lambda backend: logs.replace(backend, "s", rows(0, 1, "rival")),
    "discards": lambda backend: logs.replace(backend, "s", rows(0, 1, "rival"), discard_displaced=True),
    "rewrites the metadata": lambda backend: logs.commit(backend, "s"),
    "deletes": lambda backend: logs.delete(backend, "s"),
    "re-creates": delete_and_recreate,
    "creates and deletes": lambda backend: (delete_and_recreate(backend), logs.delete(backend, "s")),
}


def prepare(backend, kind):
    """A session with a backup, a segment and recent rows; or for `create`, none. Returns its entry."""
    if kind == "create":
        logs.create(backend, "neighbour")
        return None
    logs.create(backend, "s", rows(0, 2, "old"))
    logs.replace(backend, "s", rows(0, 2))
    logs.append(backend, "s", rows(2, 5))
    return backend.stat("s")


def claim_for(backend, kind):
    return claimed(backend, "s", header_line("s") if kind == "create" else None)


def contents(backend):
    try:
        tails = [backend.read_tail("s", name) for name in backend.stat("s").tails]
    except SessionNotFoundError:
        return None
    return body(backend, "s"), logs.backup_bodies(backend, "s"), tails


def in_turn(kind, *steps):
    """The contents after the write ("write") and rivals have run one after another."""
    backend = MemoryS3().open()
    entry = prepare(backend, kind)
    for step in steps:
        if step == "write":
            with claim_for(backend, kind) as claim:
                WRITES[kind](claim, entry)
        else:
            step(backend)
    return contents(backend)


def at_request(backend, number, handler):
    """Hand the request with this number, from 0, to `handler(send)`. The list that is returned says if it came."""
    numbers, reached = count(), []

    def choose(send, method, request):
        if next(numbers) != number:
            return send()
        reached.append(method)
        return handler(send)

    intercept(backend, choose)
    return reached


def at_create(backend, handler):
    """The same for the first request that stores an object."""
    numbers = count()
    intercept(
        backend, lambda send, method, request: handler(send) if method == "put_object" and not next(numbers) else send()
    )


@pytest.mark.slow
@pytest.mark.parametrize("repeated", [False, True], ids=["before a request", "between a request and its repeat"])
@pytest.mark.parametrize("rival", RIVALS)
@pytest.mark.parametrize("kind", WRITES)
@pytest.mark.usefixtures("eager_pruning")
def test_a_rival_at_any_request_leaves_what_the_two_would_leave_in_turn(kind, rival, repeated):
    for number in count():
        server = MemoryS3()
        backend, other = server.open(), server.open()
        entry = prepare(backend, kind)

        acted = []

        def interrupt(send, other=other, acted=acted):
            if repeated:
                with suppress(OSError):
                    send()
            with suppress(SessionNotFoundError):
                RIVALS[rival](other)
                acted.append(RIVALS[rival])
            return send()

        with claim_for(backend, kind) as claim:
            reached = at_request(backend, number, interrupt)
            try:
                WRITES[kind](claim, entry)
                succeeded = True
            except (WriteConflictError, SessionExistsError):
                succeeded = False
        if not reached:
            break
        assert succeeded or acted
        allowed = [in_turn(kind, "write", *acted) if succeeded else in_turn(kind, *acted)]
        if succeeded and rival == ("creates and deletes" if kind == "create" else "rewrites the metadata"):
            allowed.append(in_turn(kind, *acted, "write"))  # This rival leaves the write's premise true.
        assert contents(other) in allowed, f"at request {number}, {reached[0]}"
    assert number >= 4


def test_a_creator_that_loses_at_any_request_is_told_that_the_id_is_taken():
    for number in count():
        server = MemoryS3()
        backend, other = server.open(), server.open()
        prepare(backend, "create")
        winners = []

        def interrupt(send, other=other, winners=winners):
            with suppress(SessionExistsError):
                logs.create(other, "s", rows(0, 2, "rival"))
                winners.append(rows(0, 2, "rival"))
            return send()

        with claim_for(backend, "create") as claim, suppress(SessionExistsError):
            reached = at_request(backend, number, interrupt)
            WRITES["create"](claim, None)
            winners.append(ROW)
        assert winners == [body(other, "s")]
        if not reached:
            break
    assert number >= 4


@pytest.fixture
def fresh_stores(request):
    """Gives two backends on a new store at each call."""
    if request.param == "memory":

        def open_two():
            server = MemoryS3()
            return server.open(), server.open()

        yield open_two
        return
    url, numbers = request.getfixturevalue("s3_url"), count()
    with closing(open_backend(url)) as first, closing(open_backend(url)) as second:

        def empty_both():
            if next(numbers):
                files = second._files
                files.remove([found.path for folder in ("journal", "data") for found in files.below(folder)])
            return first, second

        yield empty_both


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fresh_stores", "stored", "dies"),
    [("moto", True, False), *(("memory", stored, dies) for stored in (False, True) for dies in (False, True))],
    indirect=["fresh_stores"],
)
@pytest.mark.parametrize("kind", WRITES)
def test_a_failure_at_any_request_leaves_the_old_state_or_the_new(fresh_stores, kind, stored, dies):
    """`stored`: the request takes effect and only its reply is lost. `dies`: no later request is made."""
    old, new = in_turn(kind), in_turn(kind, "write")
    outcomes = []
    for number in count():
        backend, successor = fresh_stores()
        entry = prepare(successor, kind)

        def fail(send, backend=backend):
            if dies:
                intercept(backend, lambda send, method, request: fail(lambda: None))
            if stored:
                send()
            raise TimeoutError

        with claim_for(backend, kind) as claim:
            reached = at_request(backend, number, fail)
            try:
                WRITES[kind](claim, entry)
                allowed = [new]
            except BackendError:
                allowed = [old, new]
        stop_intercepting(backend)
        outcomes.append(contents(successor))
        assert outcomes[-1] in allowed, f"at request {number}"
        if not reached:
            break

        if outcomes[-1] is None:
            logs.create(successor, "s")
        logs.append(successor, "s", ROW)
        assert body(successor, "s") == (outcomes[-1] or [b""])[0] + ROW
        logs.delete(successor, "s")
        assert successor._files.below("data") == []
    assert (outcomes[0], outcomes[-1]) == (old, new)


@pytest.mark.parametrize("kind", ["create", "append and merge", "replace"])
def test_a_record_that_arrives_after_its_writer_gave_up_finds_its_objects(kind):
    server = MemoryS3()
    backend, delayed = server.open(), []
    entry = prepare(backend, kind)

    def delay_the_record(send, method, request):
        if method == "put_object" and "/journal/" in request["Key"]:
            delayed.append(send)
            raise TimeoutError
        return send()

    with claim_for(backend, kind) as claim, pytest.raises(BackendError):
        intercept(backend, delay_the_record)
        WRITES[kind](claim, entry)
    delayed[0]()
    assert contents(server.open()) == in_turn(kind, "write")


@pytest.mark.parametrize("kind", WRITES)
def test_a_request_that_collides_with_its_own_first_attempt_has_succeeded(s3_url, kind):
    with closing(open_backend(s3_url)) as backend:
        entry = prepare(backend, kind)
        with claim_for(backend, kind) as claim:
            intercept(backend, lambda send, method, request: [send(), send()][1] if method == "put_object" else send())
            WRITES[kind](claim, entry)
        assert contents(backend) == in_turn(kind, "write")


@pytest.mark.parametrize("rival", ["appends the same rows", "merges", "replaces", "deletes", "re-creates"])
@pytest.mark.usefixtures("eager_pruning")
def test_a_writer_that_stalls_before_its_create_is_refused_though_the_number_is_free_again(s3_url, rival):
    with closing(open_backend(s3_url)) as backend, closing(open_backend(s3_url)) as other:
        entry, accepted = prepare(backend, "append"), []

        def stall(send):
            logs.append(other, "s", ROW)
            RIVALS[rival](other)
            accepted.append(send())
            return accepted[0]

        with claimed(backend, "s") as claim, pytest.raises(WriteConflictError):
            at_create(backend, stall)
            claim.append(ROW, entry.live.revision)
        assert accepted
        assert contents(other) == in_turn("append", "write", RIVALS[rival])
        assert len(other._files.below("journal")) == 2


def test_a_writer_that_is_long_out_of_date_gets_a_conflict():
    server = MemoryS3()
    backend = server.open()
    at = logs.create(backend, "s")
    with claimed(backend, "s") as claim, pytest.raises(WriteConflictError):
        append_many(server.open(), 2 * NONCES_KEPT)
        claim.append(ROW, at)


def test_a_writer_overtaken_by_too_many_in_mid_request_is_told_that_the_outcome_is_unknown():
    server = MemoryS3()
    backend = server.open()
    at = logs.create(backend, "s")
    with claimed(backend, "s") as claim, pytest.raises(BackendError, match="not known whether"):
        at_create(backend, lambda send: (send(), append_many(server.open(), NONCES_KEPT))[0])
        claim.append(ROW, at)
    assert body(server.open(), "s") == ROW * (NONCES_KEPT + 1)


@pytest.mark.usefixtures("eager_pruning")
def test_a_reader_never_gets_a_stray_in_place_of_the_record_that_it_saw_listed(s3_url):
    with closing(open_backend(s3_url)) as reader, closing(open_backend(s3_url)) as writer:
        at, stalled = logs.create(writer, "s"), []

        def stall(send):
            stalled.append(send)
            raise TimeoutError

        with claimed(writer, "s") as claim, pytest.raises(BackendError):
            at_create(writer, stall)
            claim.append(rows(0, 1, "never acknowledged"), at)
        logs.append(writer, "s", ROW)
        reader.exists()
        reached = at_request(reader, 1, lambda send: (logs.append(writer, "s", ROW), stalled[0](), send())[2])
        assert (body(reader, "s"), reached) == (ROW * 2, ["get_object"])


@pytest.mark.slow
@pytest.mark.parametrize("rival", RIVALS)
@pytest.mark.usefixtures("eager_pruning")
def test_a_reader_with_a_rival_at_any_request_gets_the_old_log_or_the_new(rival):
    for number in count():
        server = MemoryS3()
        backend, other = server.open(), server.open()
        prepare(other, "append")
        assert backend.exists()
        reached = at_request(backend, number, lambda send, other=other: (RIVALS[rival](other), send())[1])
        try:
            assert body(backend, "s") in (rows(0, 5), (contents(other) or [None])[0])
        except (WriteConflictError, SessionNotFoundError):
            assert rival in ("discards", "deletes", "re-creates", "creates and deletes")
        if not reached:
            break
    assert number == 3


def test_what_a_dead_writer_staged_is_collected_by_the_next_commit():
    server = MemoryS3()
    backend = server.open()
    logs.create(backend, "s", ROW)
    before = set(server.objects)
    server.open().claim("s").stage(header_line("s"), [ROW])
    (orphan,) = set(server.objects) - before
    with claimed(backend, "s") as claim:
        staged = claim.stage(header_line("s"), [ROW * 2])
        claim.commit(change(revision(backend, "s")))
        assert orphan not in server.objects
        claim.commit(change(revision(backend, "s"), live=staged))
    assert contents(backend) == (ROW * 2, [ROW], [])


def test_a_delete_that_was_cut_short_is_finished_by_the_next_try():
    server = MemoryS3()
    backend = server.open()
    prepare(backend, "delete")

    def refuse_deletes(send, method, request):
        return {"Errors": [{"Code": "AccessDenied"}]} if method == "delete_objects" else send()

    intercept(backend, refuse_deletes)
    with pytest.raises(TurnlogError, match=r"could not be deleted \(AccessDenied"):
        logs.delete(backend, "s")
    with pytest.raises(SessionNotFoundError):
        logs.delete(server.open(), "s")
    names = [key.rpartition("/")[2] for key in sorted(server.session_objects())]
    assert names == ["000000000005", "000000000005.seen", "turnlog-store.json"]


@pytest.mark.parametrize("how", ["drop", "discard"])
def test_a_log_whose_objects_cannot_be_removed_is_not_reported_as_freed(how):
    backend = MemoryS3().open()
    entry = prepare(backend, "replace")
    denied = {"Errors": [{"Code": "AccessDenied"}]}
    intercept(backend, lambda send, method, request: denied if method == "delete_objects" else send())
    with pytest.raises(BackendError, match=r"still in the bucket.*AccessDenied"):
        if how == "drop":
            logs.commit(backend, "s", drop=entry.backups)
        else:
            logs.replace(backend, "s", ROW, discard_displaced=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in WRITES if kind != "create"])
def test_a_label_at_any_request_of_a_write_is_kept_and_does_not_stop_the_write(kind):
    expected = in_turn(kind, "write")
    for number in count():
        server = MemoryS3()
        backend, other = server.open(), server.open()
        entry = prepare(backend, kind)

        def label(send, other=other):
            with suppress(SessionNotFoundError):
                other.labels.change("s", {"user": "7"})
            return send()

        with claim_for(backend, kind) as claim:
            reached = at_request(backend, number, label)
            WRITES[kind](claim, entry)
        if not reached:
            break
        assert contents(other) == expected
        assert kind == "delete" or other.stat("s").labels == {"user": "7"}
    assert number >= 4


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("what", ["labels", "checkpoint"])
def test_a_death_at_any_request_leaves_the_old_labels_and_checkpoint_or_the_new(what, stored):
    def write(backend, value):
        if what == "labels":
            backend.labels.change("s", {"a": value, "b": value})
        else:
            logs.save_checkpoint(backend, "s", value.encode())

    outcomes = []
    for number in count():
        server = MemoryS3()
        prepare(backend := server.open(), "append")
        before = contents(backend)

        def die(send, backend=backend):
            intercept(backend, lambda send, method, request: die(lambda: None))
            if stored:
                send()
            raise TimeoutError

        reached = at_request(backend, number, die)
        with suppress(BackendError):
            write(backend, "new")
        successor = server.open()
        outcomes.append(successor.stat("s").labels or successor.checkpoints.load("s"))
        assert outcomes[-1] in (None, {"a": "new", "b": "new"}, b"new")
        assert contents(successor) == before
        write(successor, "next")
        if not reached:
            break
    assert outcomes[0] is None and outcomes[-1]


def test_a_create_that_meets_one_under_way_is_sent_again():
    backend = MemoryS3().open()
    at = logs.create(backend, "s")

    def conflict(send):
        raise refusal(409, "ConditionalRequestConflict")

    with claimed(backend, "s") as claim:
        reached = at_request(backend, 1, conflict)
        claim.append(ROW, at)
    assert (body(backend, "s"), reached) == (ROW, ["put_object"])
