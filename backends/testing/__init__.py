"""The conformance kit: pytest classes that hold a backend to the contract.

    class TestMyBackend(BackendConformance, LabelConformance):
        @pytest.fixture
        def location(self, tmp_path):
            return f"mine://{tmp_path}/store"

        def plant(self, location, session_id, version, header_line, body): ...

A `BlobStore` takes `BlobStoreConformance`, and needs only `location`.

Any other backend takes `BackendConformance`, or `InProcessConformance` if no other process can open its stores. Each of
the other classes is for an optional ability. docs/writing-a-backend.md describes them.
"""

import pytest

# Before the imports, or a failed assertion would not show its values.
_WITH_TESTS = "attachments batches blobs checkpoints commits concurrency damage direct labels reading seeking"
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _WITH_TESTS.split()))

from turnlog.backends.testing.attachments import AttachmentConformance, InProcessAttachmentConformance  # noqa: E402
from turnlog.backends.testing.batches import BatchConformance, MonitorConformance  # noqa: E402
from turnlog.backends.testing.blobs import BlobChecks  # noqa: E402
from turnlog.backends.testing.checkpoints import CheckpointConformance  # noqa: E402
from turnlog.backends.testing.commits import CommitChecks, ErasureConformance  # noqa: E402
from turnlog.backends.testing.concurrency import ConcurrencyChecks, ProcessChecks  # noqa: E402
from turnlog.backends.testing.damage import ChecksumConformance, RefusalChecks, TornTailConformance  # noqa: E402
from turnlog.backends.testing.direct import DirectWriteConformance  # noqa: E402
from turnlog.backends.testing.labels import ActivityIndexConformance, LabelConformance  # noqa: E402
from turnlog.backends.testing.reading import ReadingChecks  # noqa: E402
from turnlog.backends.testing.seeking import SeekingConformance  # noqa: E402

__all__ = [
    "ActivityIndexConformance",
    "AttachmentConformance",
    "BackendConformance",
    "BatchConformance",
    "BlobStoreConformance",
    "CheckpointConformance",
    "ChecksumConformance",
    "DirectWriteConformance",
    "ErasureConformance",
    "InProcessAttachmentConformance",
    "InProcessConformance",
    "LabelConformance",
    "MonitorConformance",
    "SeekingConformance",
    "TornTailConformance",
]


class InProcessConformance(ReadingChecks, RefusalChecks, CommitChecks, ConcurrencyChecks):
    """All of `BackendConformance` but its tests across processes."""


class BackendConformance(InProcessConformance, ProcessChecks):
    """The tests for every backend. Supply a `location` fixture and `plant`, and if need be `locks` and `options`."""


class BlobStoreConformance(
    BlobChecks,
    BackendConformance,
    ChecksumConformance,
    SeekingConformance,
    CheckpointConformance,
    LabelConformance,
    ErasureConformance,
    AttachmentConformance,
):
    """All the tests for a `BlobStore`. Supply a `location` fixture, and if need be `options`."""
