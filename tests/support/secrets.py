"""A text to erase, and ways to look for it that share no code with the walker."""

import io
import json
from pathlib import Path

import zstandard

import turnlog
from tests.support.logs import all_stored, saved_tails
from tests.support.sql import frames_in

SECRET = "sk-live-4f9XqT7bZ2"
MARKER = "[redacted]"


def holders(store, text=SECRET):
    """The sessions in which `grep --backups` finds the text."""
    report = turnlog.search(store, text, fixed=True, backups=True)
    assert report.ok, report.failures
    return [found.id for found in report if found.matches]


def raw_bytes(store):
    """Every file of a local store with its path, also decompressed. Of any store, all that its backend gives."""
    for info in store.list():
        entry = store._backend.stat(info.id)
        yield from (*all_stored(store, info.id), *saved_tails(store, info.id), entry.notes)
        yield json.dumps(dict(entry.labels)).encode()
    root = Path(store.location.removeprefix("sqlite:///"))
    beside = root.with_name("attachments") if root.name == "sessions" else root
    if root.is_absolute() and root.exists():
        for path in root.parent.glob(f"{root.name}*") if root.is_file() else root.parent.rglob("*"):
            if root.is_file() or path.is_relative_to(root) or path.is_relative_to(beside):
                yield str(path).encode()
                yield (data := path.read_bytes() if path.is_file() else b"")
                if root.is_file():
                    yield from frames_in(data)
                if path.name.endswith(".zstd"):
                    yield zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True).read()


def is_gone(store, text=SECRET):
    return not holders(store, text) and not any(text.encode() in data for data in raw_bytes(store))
