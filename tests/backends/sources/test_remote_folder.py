"""A harness's sessions folder on other filesystems reads as it does on the disk."""

import random
import shutil
import stat
import uuid
import zipfile
from contextlib import closing

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from msgspec.structs import replace

from tests.support.s3 import raw_s3, record_requests
from turnlog.backends import Backend, ForkPoint, open_backend
from turnlog.backends.contract import children_of
from turnlog.backends.remote import RemoteBackend
from turnlog.backends.testing import logs
from turnlog.backends.testing.logs import body, header_line, rows
from turnlog.format.errors import ConfigError, CorruptLogError, SessionNotFoundError, TurnlogError, WriteConflictError

IN_MEMORY = "fsmemory"


class InMemory(MemoryFileSystem):
    """fsspec's own memory filesystem, under a scheme that turnlog does not have."""

    protocol = IN_MEMORY

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{IN_MEMORY}://"))


fsspec.register_implementation(IN_MEMORY, InMemory, clobber=True)


@pytest.fixture(scope="module", params=["jsonl", "zstd"])
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("home") / "sessions"
    suffix = ".jsonl" if request.param == "jsonl" else ".jsonl.zstd"
    backend = open_backend(f"{request.param}://{root}")
    logs.create(backend, "rich", rows(0, 1), header=header_line("rich", 0))
    logs.replace(backend, "rich", rows(0, 2))
    logs.replace(backend, "rich", rows(0, 3), fork=ForkPoint("g1", 2), notes=b'{"a":1}', tails=(b"torn",))
    backend.labels.change("rich", {"user": "7"})
    logs.create(backend, "large", *logs.bulky_blocks(9), header=header_line("large", cwd="/a"))
    logs.create(backend, "child", header=header_line("child", parentSession="rich", origin="subagent"))
    for session_id in ("g[1]", "g1", "..", "torn", "misplaced", "doubled"):
        logs.create(backend, session_id, rows(0, 2, session_id))
    with (root / f"_no-cwd/torn/session.v4{suffix}").open("ab") as log:
        log.write(b"\x28\xb5")
    shutil.move(root / "_no-cwd/misplaced", root / "--a--/misplaced")
    shutil.copytree(root / "_no-cwd/doubled", root / "--a--/doubled")
    for path, content in {
        "_no-cwd/empty/session.v4" + suffix: b"",
        "_no-cwd/future/session.v5.jsonl": header_line("future", 5) + b"garbage",
        "_no-cwd/no-session/notes.txt": b"x",
        "_no-cwd/rich/deeper/session.jsonl": b"x",
        "index.db": b"x",
    }.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    return root


def upload(folder, filesystem, url):
    for path in folder.rglob("*"):
        if path.is_file():
            filesystem.pipe_file(f"{url}/{path.relative_to(folder).as_posix()}", path.read_bytes())
    return url


@pytest.fixture(params=["zip", "zip without a prefix", "tar", "local", "memory", "s3"])
def url(request, folder, tmp_path):
    match request.param:
        case "zip" | "tar":
            archive = shutil.make_archive(tmp_path / "a", request.param, folder.parent)
            yield f"{request.param}://{'./' * (request.param == 'tar')}sessions::{archive}"
        case "zip without a prefix":
            yield f"zip://::{shutil.make_archive(tmp_path / 'a', 'zip', folder)}"
        case "local":
            yield f"local://{folder}"
        case "s3":
            bucket = request.getfixturevalue("s3_url")
            yield upload(folder, raw_s3(), bucket)
        case "memory":
            yield (url := upload(folder, fsspec.filesystem(IN_MEMORY), f"{IN_MEMORY}://{uuid.uuid4().hex}"))
            fsspec.filesystem(IN_MEMORY).rm(url, recursive=True)


def portable(entry):
    """The entry without what depends on where it is stored."""

    def bare(log):
        return replace(log, location="", modified=0, revision="")

    problems = [(problem.kind, problem.finding[:20]) for problem in entry.problems]
    return replace(entry, live=bare(entry.live), backups=tuple(map(bare, entry.backups)), problems=problems)


def everything(backend, entry):
    found = [backend.read_tail(entry.id, name) for name in entry.tails]
    for backup in (None, *(log.name for log in entry.backups)):
        try:
            with backend.read(entry.id, backup=backup) as reader:
                found.append((reader.header_line, hash(b"".join(reader.blocks())), reader.torn_tail, reader.departures))
        except TurnlogError as error:
            found.append((type(error), error.reason))
    return found


@pytest.mark.slow
def test_it_lists_and_reads_as_the_local_folder_does_and_cannot_be_written(folder, url):
    local = open_backend(str(folder))
    expected = {entry.id: portable(entry) for entry in local.list()}
    assert len(expected) == 11
    with closing(open_backend(url)) as remote:
        for session_id, entry in expected.items():
            assert portable(remote.stat(session_id)) == portable(local.stat(session_id))
            assert everything(remote, entry) == everything(local, entry)
        assert {entry.id: portable(entry) for entry in remote.list()} == expected
        assert [entry.id for entry in children_of(remote, "rich")] == ["child"]
        assert body(remote, "rich", after=remote.stat("rich").live.revision) == b""
        for absent in ("no-session", "g*", "../index.db", "\ud83d/", "x" * 5000, ""):
            with pytest.raises(SessionNotFoundError):
                remote.stat(absent)
        for write in (logs.create, logs.delete):
            with pytest.raises(ConfigError, match="read-only"):
                write(remote, "rich")


def test_two_readers_of_one_file_in_memory_keep_their_own_places(folder):
    memory = fsspec.filesystem(IN_MEMORY)
    remote = open_backend(url := upload(folder, memory, f"{IN_MEMORY}://{uuid.uuid4().hex}"))
    with remote.read("large") as first, remote.read("large") as second:
        pairs = list(zip(first.blocks(), second.blocks(), strict=True))
    memory.rm(url, recursive=True)
    for blocks in zip(*pairs, strict=True):
        assert b"".join(blocks).splitlines() == b"".join(logs.bulky_blocks(9)).splitlines()


def test_a_bucket_is_listed_without_downloading_its_logs_and_is_never_stale(s3_url):
    s3, path = raw_s3(), f"{s3_url}/_no-cwd/s/session.v4.jsonl"
    content = header_line("s") + rows(0, 1, random.Random(1).randbytes(100_000).hex())
    s3.pipe_file(path, content)
    with closing(open_backend(s3_url)) as remote:
        assert remote.exists()
        requests = record_requests(remote)
        (entry,) = remote.list()
        assert [request.get("Range") for _, request in requests] == [None, "bytes=0-16383"]

        with remote.read("s") as reader, pytest.raises(WriteConflictError, match="changed"):
            s3.pipe_file(path, content + rows(1, 2))
            list(reader.blocks())
        with pytest.raises(WriteConflictError):
            remote.read("s", after=entry.live.revision)
        assert body(remote, "s").endswith(rows(1, 2))
        s3.mv(path, f"{s3_url}/--moved--/s/session.v4.jsonl")
        assert "--moved--" in remote.stat("s").live.location


@pytest.mark.parametrize(
    "location", ["zip://typo::{archive}", "zip://::{archive}", "zip://sessions::{archive}.gone", "local://{archive}.d"]
)
def test_a_location_without_sessions_never_passes_for_an_empty_store(tmp_path, location):
    logs.create(open_backend(str(tmp_path / "home/sessions")), "s")
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "home")
    backend = open_backend(location.format(archive=archive))
    for look in (backend.list, lambda: backend.stat("s")):
        with pytest.raises(ConfigError):
            look()


def test_a_file_that_is_no_archive_is_one_clear_error(tmp_path):
    (tmp_path / "a.zip").write_bytes(b"not an archive")
    with pytest.raises(ConfigError, match="not a zip file"):
        open_backend(f"zip://::{tmp_path}/a.zip").list()


def test_a_damaged_member_of_an_archive_spoils_no_other(tmp_path):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("_no-cwd/bad/session.v4.jsonl", header_line("bad") + rows(0, 1, "flip"))
        archive.writestr("_no-cwd/good/session.v4.jsonl", header_line("good") + rows(0, 1))
        archive.writestr("_no-cwd/good/meta.json", "flip")
    path.write_bytes(path.read_bytes().replace(b"flip", b"flop"))
    backend = open_backend(f"zip://::{path}")
    assert {entry.id: entry.inspection.status for entry in backend.list()} == {"bad": "malformed", "good": "current"}
    assert body(backend, "good") == rows(0, 1)
    with pytest.raises(CorruptLogError, match="archive is damaged"):
        body(backend, "bad")


def statuses(url):
    return {entry.id: entry.inspection.status for entry in open_backend(url).list()}


@pytest.fixture
def linked(tmp_path):
    """A sessions folder with a linked project, and a project and a session on a disk that is not there."""
    root = tmp_path / "sessions"
    logs.create(open_backend(str(root)), "here")
    logs.create(open_backend(str(root)), "linked", rows(0, 1), header=header_line("linked", cwd="/a"))
    (root / "--a--").rename(tmp_path / "disk")
    (root / "--a--").symlink_to(tmp_path / "disk")
    (root / "--b--").symlink_to(tmp_path / "unplugged")
    (root / "_no-cwd/away").symlink_to(tmp_path / "unplugged")
    return root


def test_links_are_followed_and_those_that_lead_nowhere_are_listed_as_unreadable(linked):
    url = f"local://{linked}"
    assert statuses(url) == {"here": "current", "linked": "current", "--b--": "malformed", "away": "malformed"}
    assert body(open_backend(url), "linked") == rows(0, 1)


def test_links_in_an_archive_are_listed_as_unreadable(linked, tmp_path):
    tar = shutil.make_archive(tmp_path / "a", "tar", tmp_path, "sessions")
    assert statuses(f"tar://sessions::{tar}") == {"here": "current"} | dict.fromkeys(
        ["--a--", "--b--", "away"], "malformed"
    )
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("_no-cwd/here/session.v4.jsonl", header_line("here"))
        link = zipfile.ZipInfo("--a--")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, "/disk")
    assert statuses(f"zip://::{tmp_path}/a.zip") == {"here": "current", "--a--": "malformed"}


def test_a_folder_that_cannot_be_listed_is_unreadable_and_never_absent(tmp_path, monkeypatch):
    logs.create(open_backend(str(tmp_path)), "open")
    logs.create(open_backend(str(tmp_path)), "closed", header=header_line("closed", cwd="/a"))

    def ls(fs, path, ls=LocalFileSystem.ls, **options):
        if "--a--" in path:
            raise PermissionError("Permission denied")
        return ls(fs, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", ls)
    assert statuses(f"local://{tmp_path}") == {"open": "current", "--a--": "malformed"}
    with pytest.raises(ConfigError, match="Permission denied"):
        open_backend(f"local://{tmp_path}").stat("closed")


def test_a_log_above_the_session_folders_is_listed_as_unreadable(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("_no-cwd/here/session.v4.jsonl", header_line("here"))
        archive.writestr("loose/session.v4.jsonl", header_line("loose"))
    assert statuses(f"zip://::{tmp_path}/a.zip") == {"here": "current", "session.v4.jsonl": "malformed"}


def test_the_backend_for_a_url_leaves_no_member_of_the_contract_at_its_default():
    members = {name for name in vars(Backend) if not name.startswith("_")}
    required = {*Backend.__abstractmethods__, "access", "labels", "checkpoints", "index", "attachments", "folder"}
    assert required <= members & vars(RemoteBackend).keys()
