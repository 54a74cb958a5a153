"""The names in the harness's export of a session. No I/O.

session.v4.jsonl                  the main session
subagents/ID/session.v4.jsonl     each descendant, forks too
media/sha256:HASH.EXT             each image
files/HH/HASH/NAME                each attached file
"""

import re
from collections.abc import Collection, Iterable

from turnlog.backends.folder.layout import Generation, is_desktop_litter, parse_generation
from turnlog.format.header import CURRENT_VERSION

MAIN_LOG = Generation(CURRENT_VERSION, compressed=False).name
FOLDERS = ("subagents", "media", "files")

# Tools that unpack on Windows put another character, or none, in place of the colon.
_ATTACHMENT = re.compile(r"media/sha256.{0,3}?([0-9a-f]{64})\.\w+|files/[0-9a-f]{2}/([0-9a-f]{64})/[^/]+")
_UNSAFE_IN_ID = re.compile(r"[^A-Za-z0-9_-]")
_UNSAFE_IN_FILE_NAME = re.compile(r'[<>:"|?*\x00-\x1f\x7f\ud800-\udfff]')
_EXTENSIONS = {"image/png": "png", "image/jpeg": "jpg", "image/webp": "webp", "image/gif": "gif"}
_MAX_NAME_BYTES = 255


def is_export(top_names: Collection[str]) -> bool:
    """Whether a folder with these names in it is an export: one log, and nothing that an export does not have."""
    rest = [name for name in top_names if not (name in FOLDERS or is_litter(name))]
    return len(rest) == 1 and parse_generation(rest[0]) is not None


def has_export_with_subagents(top_names: Collection[str]) -> bool:
    """Whether an export with subagents was unpacked into a folder with these names, whatever else is there."""
    return "subagents" in top_names and any(map(parse_generation, top_names))


def is_litter(name: str) -> bool:
    """Whether a file manager or an archiver may have left this name in a folder."""
    return name.startswith(".") or name == "__MACOSX" or is_desktop_litter(name)


def is_log(path: str) -> bool:
    """Whether a file in an export is a session's log. An attached file may be named like one."""
    return parse_generation(path.rpartition("/")[2]) is not None and attachment_digest(path) is None


def attachment_digest(path: str) -> str | None:
    """The SHA-256 that a path promises, if it is the path of an image or an attached file."""
    match = _ATTACHMENT.fullmatch(path)
    return match and (match[1] or match[2])


def descendant_paths(session_ids: Iterable[str]) -> dict[str, str]:
    """The path of each descendant's log. Ids that the harness would give the same folder get a number."""
    paths = {}
    taken: set[str] = set()
    for session_id in session_ids:
        folder = stem = _UNSAFE_IN_ID.sub("_", session_id)[:200]
        while folder.lower() in taken:  # It may be unpacked where case is ignored.
            folder = f"{stem}-{len(taken)}" if folder == stem else f"{folder}_"
        taken.add(folder.lower())
        paths[session_id] = f"subagents/{folder}/{MAIN_LOG}"
    return paths


def image_path(digest: str, media_type: str | None) -> str:
    """The path of an image."""
    return f"media/sha256:{digest}.{_EXTENSIONS.get(media_type or '', 'bin')}"


def file_path(digest: str, name: str) -> str:
    """The path of an attached file. Its name comes from a log, so it is first made harmless."""
    name = _UNSAFE_IN_FILE_NAME.sub("_", re.split(r"[/\\]", name)[-1])
    name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").rstrip(". ")
    return f"files/{digest[:2]}/{digest}/{name or 'file'}"
