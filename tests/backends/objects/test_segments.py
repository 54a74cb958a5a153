"""What a long session costs the object store, in requests and in bytes written again."""

from contextlib import closing

import pytest

from tests.support.s3 import MemoryS3, intercept, record_requests
from turnlog.backends import open_backend, regroup
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import body, claimed, rows


@pytest.mark.slow
@pytest.mark.usefixtures("eager_pruning")
def test_merging_keeps_a_restore_short_and_rewrites_little_and_revisions_stay_good():
    server = MemoryS3()
    backend = server.open()
    batches = [row for block in logs.bulky_blocks(20) for row in block.splitlines(keepends=True)]
    revisions = [logs.create(backend, "s")]
    uploaded = record_requests(backend)
    with claimed(backend, "s") as claim:
        for number, batch in enumerate(batches):
            revisions.append(claim.append(batch, revisions[-1]))
            if number == 700:
                early_reader = server.open().read("s")
                early_blocks = early_reader.blocks()
                first_block = next(early_blocks)
    segments = [request["Body"] for _, request in uploaded if "Body" in request and "/data/" in request["Key"]]
    assert len(uploaded) < 3.5 * len(batches)
    assert sum(map(len, segments)) < 8 * sum(map(len, server.objects.values()))
    assert first_block + b"".join(early_blocks) == b"".join(batches[:701])

    backend = server.open()
    assert backend.exists()
    requests = record_requests(backend)
    assert body(backend, "s") == b"".join(batches)
    assert len(requests) <= 16
    assert len(server.session_objects()) == len(requests) + 1
    for held in (1, 700, 1990):
        assert body(backend, "s", after=revisions[held]) == b"".join(batches[held:])
    requests.clear()
    assert (body(backend, "s", after=revisions[-1]), len(requests)) == (b"", 1)


def test_writers_that_come_and_go_prune_seldom_and_leave_few_records():
    server = MemoryS3()
    backend = server.open()
    logs.create(backend, "s")
    requests = record_requests(backend)
    for seq in range(40):
        logs.append(backend, "s", rows(seq, seq + 1))
        assert sum("/journal/" in key for key in server.objects) <= 10
    methods = [method for method, _ in requests]
    assert (methods.count("get_object"), methods.count("delete_objects")) == (0, 10)


def test_hundreds_of_appends_are_restored_and_listed_in_a_few_requests(s3_url):
    with closing(open_backend(s3_url)) as backend:
        at = logs.create(backend, "s")
        with claimed(backend, "s") as claim:
            for seq in range(200):
                at = claim.append(rows(seq, seq + 1, "x" * 2000), at)
            requests = record_requests(backend)
            assert body(backend, "s") == rows(0, 200, "x" * 2000)
            assert len(requests) <= 5
        logs.create(backend, "t")
    with closing(open_backend(s3_url)) as backend:
        assert backend.exists()
        requests = record_requests(backend)
        assert logs.ids(backend) == ["s", "t"]
        assert [method for method, _ in requests] == ["list_objects_v2", "get_object", "get_object"]


def one_request(server, earlier):
    """What a chat service does for one message, through a new backend. Returns each request's name and reply."""
    backend, exchanges = server.open(), []
    intercept(backend, lambda send, method, request: exchanges.append((method, reply := send())) or reply)
    with claimed(backend, "s") as claim:
        at = backend.stat("s").live.revision
        assert backend.checkpoints.load("s") == b"checkpoint"
        body(backend, "s", after=at)
        with backend.checkpoints.read_range("s", earlier, at) as reader:
            assert b"".join(reader.blocks())
        for seq in range(5):
            at = claim.append(rows(seq, seq + 1), at)
        claim.save_checkpoint(at, 1, b"checkpoint")
    return exchanges


@pytest.mark.parametrize("how", ["appended", "staged"])
@pytest.mark.slow
def test_one_request_costs_the_same_whatever_the_length_of_the_log_and_the_number_of_sessions(how):
    costs = []
    for count in (1, 12):
        server = MemoryS3()
        backend = server.open()
        for number in range(count):
            logs.create(backend, f"s{number}")
        blocks = logs.bulky_blocks(count)
        at = logs.create(backend, "s", *blocks * (how == "staged"))
        with claimed(backend, "s") as claim:
            for block in blocks * (how == "appended"):
                for batch in regroup([block], 80_000):
                    at = claim.append(batch, at)
            claim.save_checkpoint(claim.append(rows(0, 20, "x" * 4000), at), 1, b"checkpoint")
        exchanges = one_request(server, at)
        costs.append(([method for method, _ in exchanges], [len(reply.get("Contents", ())) for _, reply in exchanges]))
    assert costs[0] == costs[1]
    assert len(costs[0][0]) <= 33


def test_a_range_fetches_only_its_own_segments_and_a_save_without_a_checkpoint_nothing():
    backend = MemoryS3().open()
    at = logs.create(backend, "s", *(blocks := logs.bulky_blocks(12)))
    with backend.read("s") as reader:
        found = [(block, reader.position) for block in reader.blocks()]
    requests = record_requests(backend)
    with backend.checkpoints.read_range("s", found[5][1], found[6][1]) as reader:
        assert hash(b"".join(reader.blocks())) == hash(found[6][0])
    assert len(requests) == 2  # A listing, which shows that the record is unchanged, and one segment.
    assert sum(len(block) for block, _ in found) == sum(map(len, blocks))
    with claimed(backend, "s") as claim:
        requests.clear()
        claim.save_checkpoint(at, 1, None)
        assert requests == []


def test_last_rows_cost_no_request_after_a_listing():
    backend = MemoryS3().open()
    logs.create(backend, "empty")
    logs.create(backend, "copied", rows(0, 3), rows(3, 4))
    logs.create(backend, "written")
    logs.append(backend, "written", rows(0, 2))
    entries = backend.list()
    requests = record_requests(backend)
    last_rows = {entry.id: backend.checkpoints.last_row(entry) for entry in entries}
    assert (last_rows, requests) == ({"empty": b"", "copied": rows(3, 4), "written": rows(1, 2)}, [])
