"""The stores that the cases read. Each is made when first needed and kept in the cache."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import turnlog
import turnlog.backends
from benchmarks import harness, synthetic
from benchmarks.results import MeasurementError

BACKENDS = ("zstd", "jsonl", "sqlite")


def url(backend: str, folder: Path) -> str:
    """Every store here has a folder of its own, so that it can be sized, cloned and removed in one way."""
    return f"sqlite:///{folder}/sessions.db" if backend == "sqlite" else f"{backend}://{folder}"


def size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def copy_store(source: str, target: str, session_id: str) -> None:
    with turnlog.open(source) as source_store, turnlog.open(target) as target_store:
        if failures := turnlog.copy(source_store, target_store, [session_id]).failures:
            raise MeasurementError(failures[0].reason)


class Stores:
    def __init__(self, cache: Path, scale: float) -> None:
        self.cache, self.scale = cache, scale

    def generated(self, profile: str, times: float = 1) -> Path:
        """A zstd folder of v0 logs."""
        scale = self.scale * times
        return _kept(self.cache / f"{profile}-x{scale:g}", lambda root: synthetic.generate(profile, root, scale))

    def as_v4(self, profile: str) -> Path:
        """The same conversation as the harness would have written it today."""
        source = self.generated(profile)

        def rewrite(root: Path) -> None:
            with harness.running("read", source) as answers:
                written = harness.ask("write", root, answers=answers)
            if not written or not all(answer["ok"] for answer in written):
                raise harness.HarnessError(f"the harness could not rewrite {source} as v4: {written}")

        return _kept(source.with_name(f"{source.name}-v4"), rewrite)

    def on_backend(self, folder: Path, session_id: str, backend: str) -> Path:
        """One session of a cached zstd folder, copied verbatim."""
        if backend == "zstd":
            return folder
        name = f"{folder.name}-{backend}"
        return self.written_by_turnlog(name, lambda root: copy_store(str(folder), url(backend, root), session_id))

    def written_by_turnlog(self, name: str, make: Callable[[Path], object]) -> Path:
        return _kept(self._of_this_build / name, make)

    @cached_property
    def _of_this_build(self) -> Path:
        """How a backend lays out its bytes is part of what is measured, so a change to one discards these stores."""
        sources = sorted(Path(turnlog.backends.__file__).parent.rglob("*.py"))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
        current = self.cache / f"written-by-turnlog-{digest}"
        for stale in set(self.cache.glob("written-by-turnlog-*")) - {current}:
            shutil.rmtree(stale)
        return current


def _kept(folder: Path, make: Callable[[Path], object]) -> Path:
    """A store takes its name only once it is whole, so an interrupted run leaves nothing to mislead the next."""
    if not folder.exists():
        print(f"making {folder}", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="unfinished-") as scratch:
            staged = Path(scratch, "store")
            staged.mkdir()
            make(staged)
            staged.rename(folder)
    return folder
