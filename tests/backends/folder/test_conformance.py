import sys
from pathlib import Path

import pytest

from turnlog.backends.folder.layout import Generation
from turnlog.backends.registry import open_backend
from turnlog.backends.testing import (
    BackendConformance,
    CheckpointConformance,
    ChecksumConformance,
    ErasureConformance,
    LabelConformance,
    MonitorConformance,
    SeekingConformance,
    TornTailConformance,
)
from turnlog.backends.testing.logs import rows
from turnlog.backends.zstd import frames


def live_file(location, session_id):
    return Path(open_backend(location).stat(session_id).live.location)


class FolderConformance(
    BackendConformance,
    TornTailConformance,
    SeekingConformance,
    CheckpointConformance,
    ErasureConformance,
    LabelConformance,
    MonitorConformance,
):
    scheme: str
    ignores_case = sys.platform in ("win32", "darwin")

    @pytest.fixture
    def location(self, tmp_path):
        return f"{self.scheme}://{tmp_path}/home/sessions"

    def encode(self, text):
        return frames.compress(text) if self.scheme == "zstd" else text

    def plant(self, location, session_id, version, header_line, body):
        folder = Path(location.partition("://")[2], "_no-cwd", session_id)
        folder.mkdir()
        (folder / Generation(version, self.scheme == "zstd").name).write_bytes(self.encode(header_line) + body)

    def tear(self, location, session_id):
        tail = self.encode(rows(90, 91))[:20]
        with live_file(location, session_id).open("ab") as file:
            file.write(tail)
        return tail


class TestPlainFolder(FolderConformance):
    scheme = "jsonl"


class TestZstdFolder(FolderConformance, ChecksumConformance):
    scheme = "zstd"

    def damage(self, location, session_id):
        path = live_file(location, session_id)
        stored = bytearray(path.read_bytes())
        stored[len(stored) // 2] ^= 0x10
        path.write_bytes(stored)
