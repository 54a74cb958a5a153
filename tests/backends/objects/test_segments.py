"""What a long session costs the object store, in requests and in bytes written again."""

from contextlib import closing

from tests.support.s3 import MemoryS3, record_requests
from turnlog.backends import open_backend
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import body, claimed, rows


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

    requests = record_requests(backend)
    assert body(backend, "s") == b"".join(batches)
    assert len(requests) <= 16
    assert len(server.session_objects()) == len(requests) + 1
    for held in (1, 700, 1990):
        assert body(backend, "s", after=revisions[held]) == b"".join(batches[held:])
    requests.clear()
    assert (body(backend, "s", after=revisions[-1]), len(requests)) == (b"", 2)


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
        requests.clear()
        assert logs.ids(backend) == ["s", "t"]
        assert [method for method, _ in requests] == ["list_objects_v2", "get_object", "get_object"]
