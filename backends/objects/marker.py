"""The object that marks a store as turnlog's and names its layout."""

import msgspec

from turnlog.backends.objects.blobs import Blobs
from turnlog.backends.objects.layout import FOLDERS, LAYOUT_VERSION, MARKER, PROBES, RESTORE_HINT
from turnlog.format.errors import ConfigError, CorruptLogError, UnsupportedFormatError


class _Content(msgspec.Struct):
    layout: int


class Marker:
    """Reads, creates and raises a store's marker."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._version: int | None = None

    def version(self) -> int | None:
        """The store's layout as last read, or None if the location is empty."""
        self._version = self._version or self.read()
        return self._version

    def require(self) -> int:
        """The same, with a `ConfigError` in place of None."""
        if (version := self.version()) is None:
            raise ConfigError("there is no store there", hint="Check the location", location=self._blobs.location)
        return version

    def read(self) -> int | None:
        """Fetch the layout. A damaged, newer or foreign store is refused."""
        if (content := self._blobs.get(MARKER)) is None:
            # The probe runs before the store is made, so its objects say nothing about what is here.
            names = (found.key.partition("/")[0] for found in self._blobs.below(""))
            if (name := next((name for name in names if name != PROBES), None)) is None:
                return None
            if (content := self._blobs.get(MARKER)) is None:  # Another process may have just made the store.
                if name in FOLDERS:
                    raise CorruptLogError(f"{MARKER} is missing", hint=RESTORE_HINT, location=self._blobs.location)
                finding = f"it holds {name!r}, which turnlog did not put there"
                raise ConfigError(finding, hint="Use an empty location", location=self._blobs.location)
        try:
            version = msgspec.json.decode(content, type=_Content).layout
        except (ValueError, RecursionError):
            version = 0
        if version > LAYOUT_VERSION:
            raise UnsupportedFormatError(
                f"the store has object layout {version}, and this build reads up to {LAYOUT_VERSION}: "
                "it was written by a newer turnlog",
                hint="Upgrade turnlog",
                location=self._blobs.location,
            )
        if version < 1:
            raise CorruptLogError(f"{MARKER} is damaged", hint=RESTORE_HINT, location=self._blobs.location)
        return version

    def create(self) -> None:
        """Make the store, unless another process just has."""
        self._blobs.create(MARKER, _encode(LAYOUT_VERSION))

    def raise_to(self, version: int) -> None:
        """Raise the layout, so that a turnlog that knows only an earlier one refuses the store."""
        if self.require() < version:
            if (self.read() or version) < version:  # Another process may have raised it further.
                self._blobs.put(MARKER, _encode(version))
            self._version = version


def _encode(version: int) -> bytes:
    return msgspec.json.encode(_Content(version)) + b"\n"
