"""Arranging and inspecting the files of a sessions folder behind the backend's back."""

import os

from turnlog.backends.zstd import frames


def plant(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_bytes(frames.compress(text) if path.endswith(".zstd") else text)
    return root / path


def tree(root):
    """The paths of all files but the locks."""
    found = (path for path in root.rglob("*") if path.is_file() and path.name != "session.lock")
    return sorted(path.relative_to(root).as_posix() for path in found)


def raising(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call
