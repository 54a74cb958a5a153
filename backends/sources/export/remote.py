"""The harness's export behind an fsspec URL, such as `zip://::export.zip` or a prefix of a bucket."""

from turnlog.backends.objects.files import FileInfo, Files
from turnlog.backends.sources.export.bundle import Bundle, OpenFile

_DEPTH = 4  # That of files/HH/HASH/NAME.


class RemoteExport(Bundle):
    """The files of an export on any fsspec filesystem."""

    kind = "an export"

    def __init__(self, files: Files) -> None:
        super().__init__(files.location)
        self._files = files
        self._listed: dict[str, FileInfo] = {}

    def exists(self) -> bool:
        return True

    def paths(self) -> list[str]:
        self._listed = {found.path: found for found in self._files.below("", depth=_DEPTH)}
        return [*self._listed]

    def open(self, path: str) -> OpenFile:
        found = self._listed[path]
        return OpenFile(self._files.open(found), self._files.locate(path), found.size, found.modified, found.tag)
