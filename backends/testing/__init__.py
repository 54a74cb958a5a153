"""The conformance kit: pytest classes that hold a backend to the contract.

    class TestMyBackend(BackendConformance, ChecksumConformance):
        locks = False

        @pytest.fixture
        def location(self, tmp_path):
            return f"mine://{tmp_path}/store"

        def plant(self, location, session_id, version, header_line, body): ...

        def damage(self, location, session_id): ...

Every backend takes `BackendConformance`. Add `ChecksumConformance` if it can tell damaged bytes from sound ones, and
`TornTailConformance` if a crash can leave part of a batch behind.
"""

import pytest

# Before the imports, or a failed assertion would not show its values.
pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in ("commits", "concurrency", "damage", "reading")))

from turnlog.backends.testing.commits import CommitChecks  # noqa: E402
from turnlog.backends.testing.concurrency import ConcurrencyChecks  # noqa: E402
from turnlog.backends.testing.damage import ChecksumConformance, RefusalChecks, TornTailConformance  # noqa: E402
from turnlog.backends.testing.reading import ReadingChecks  # noqa: E402

__all__ = ["BackendConformance", "ChecksumConformance", "TornTailConformance"]


class BackendConformance(ReadingChecks, RefusalChecks, CommitChecks, ConcurrencyChecks):
    """Subclass it with a `location` fixture and `plant`; set `locks`, and override `options` if there are any."""
