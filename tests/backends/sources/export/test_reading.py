"""A single log, an export zip and an unpacked export as read-only stores."""

import hashlib
import os
import shutil
import struct
import zipfile

import pytest

import turnlog
from tests.cli.running import run
from tests.support.logs import files, header_line, plant, plant_old, rows, snapshot, statuses, stored, turn, turns
from turnlog.backends import AttachmentRef
from turnlog.backends.contract import children_of
from turnlog.backends.sources.export import archive
from turnlog.backends.zstd import frames

IMAGE, TABLE = b"not really an image", b"a, b\n"


def log(session_id, version=4, count=1, **members):
    return header_line(session_id, version, **members) + rows(turns(count, version=version))


def sha(content):
    return hashlib.sha256(content).hexdigest()


EXPORT = {
    "session.v4.jsonl": log("top/1", count=2),
    "subagents/kid_1/session.v4.jsonl": log("kid.1", parentSession="top/1", origin="subagent"),
    "subagents/fork/session.v4.jsonl": log("fork", parentSession="top/1"),
    f"media/sha256:{sha(IMAGE)}.png": IMAGE,
    f"files/{sha(TABLE)[:2]}/{sha(TABLE)}/session.v4.jsonl": TABLE,
}


def zipped(path, entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in entries.items():
            file.writestr(name, content)
    return path


def unpacked(path, entries):
    for name, content in entries.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


FORMS = {
    "zip": lambda path: zipped(path / "x.zip", EXPORT),
    "zip under any name": lambda path: zipped(path / "download", EXPORT, zipfile.ZIP_STORED),
    "zipped again": lambda path: zipped(
        path / "x.zip", {f"x\\{name}".replace("/", "\\"): data for name, data in EXPORT.items()} | {"__MACOSX/._x": b""}
    ),
    "unpacked": lambda path: unpacked(path / "x", EXPORT | {".DS_Store": b""}),
    "unpacked on Windows": lambda path: unpacked(path / "x", {k.replace(":", "_"): v for k, v in EXPORT.items()}),
    "fsspec": lambda path: f"zip://::{zipped(path / 'x.zip', EXPORT)}",
}


@pytest.mark.parametrize("form", FORMS)
def test_an_export_is_copied_whole_with_ids_from_its_headers(tmp_path, form):
    with turnlog.open(FORMS[form](tmp_path)) as export, turnlog.open(tmp_path / "a.db") as target:
        assert (export.is_read_only, export.main_session()) == (True, "top/1")
        assert [child.id for child in children_of(export._backend, "top/1")] == ["kid.1"]
        assert turnlog.copy(export, target).totals == {"copied": 3}
        assert snapshot(target) == {id: [data] for id, data in zip(["top/1", "kid.1", "fork"], EXPORT.values())}  # noqa: B905
        assert turnlog.copy(export, target).totals == {"unchanged": 3}
        with pytest.raises(turnlog.SessionNotFoundError):
            export.read("kid_1")


@pytest.mark.parametrize("form", FORMS)
def test_an_export_serves_its_attachments(tmp_path, form):
    with turnlog.open(FORMS[form](tmp_path)) as export:
        attachments = export._backend.attachments
        image, table, absent = AttachmentRef(sha(IMAGE)), AttachmentRef(sha(TABLE), "t.csv"), AttachmentRef("0" * 64)
        assert [b"".join(attachments.read(ref)) for ref in (image, table)] == [IMAGE, TABLE]
        assert attachments.stored([image, absent]) == {image.digest}
        with pytest.raises(turnlog.backends.AttachmentNotFoundError):
            list(attachments.read(absent))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("name", "version"), [("session.v4.jsonl", 0), ("from Ann (2).txt", 3), ("log.zip", 4)])
def test_a_log_file_of_any_name_is_a_store(tmp_path, name, version, compress):
    line, body = header_line("s", version), rows(turns(2, version=version))
    (path := tmp_path / name).write_bytes(b"".join(frames.compress_log(line, [body])) if compress else line + body)
    with turnlog.open(path) as single, turnlog.open("memory://" + name) as reference:
        plant(reference, "s", version, body)
        assert [(info.id, info.stored_version) for info in single.list()] == [("s", version)]
        assert single.read(single.main_session()).events == reference.read("s").events
        assert single.messages("s", last=2) == reference.messages("s", last=2)
        assert turnlog.verify(single).ok and [summary.id for summary in single.find()] == ["s"]
        reference.delete("s")


def test_a_log_as_an_editor_saves_it_and_one_that_grows(tmp_path):
    (path := tmp_path / "log").write_bytes(b"\xef\xbb\xbf" + log("s").replace(b"\n", b"\r\n").rstrip())
    with turnlog.open(path) as single:
        assert len(single.read("s").events) == 10
        path.write_bytes(log("s", count=2))
        assert len(single.read("s").events) == 19


def test_a_log_of_a_later_version_is_unsupported_and_not_corrupt(tmp_path):
    (path := tmp_path / "log").write_bytes(header_line("s", 99))
    with turnlog.open(path) as single, pytest.raises(turnlog.UnsupportedFormatError, match="99"):
        single.read(single.main_session())


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "not a session log"),
        (b"# Notes\n", "not a session log"),
        (b"SQLite format 3\0", "SQLite database. Open it as sqlite:///"),
    ],
)
def test_another_kind_of_file_is_named_as_such(tmp_path, content, complaint):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(turnlog.ConfigError, match=complaint):
        turnlog.open(tmp_path / "file").list()


@pytest.mark.parametrize("name", ["missing.jsonl", "missing.zip"])
def test_a_missing_file_is_no_empty_store(tmp_path, name):
    with pytest.raises(turnlog.ConfigError, match="no such file"):
        turnlog.open(tmp_path / name).list()


@pytest.mark.parametrize("form", ["log", "zip", "unpacked"])
def test_nothing_is_written_and_the_refusal_says_how_to_copy_it(tmp_path, form):
    path = unpacked(tmp_path, {"a.jsonl": log("top/1")}) / "a.jsonl" if form == "log" else FORMS[form](tmp_path)
    before = files(tmp_path)
    with turnlog.open(path) as store:
        for write in (store.resume, store.delete, store.fork, lambda id: store.label(id, {"a": "b"})):
            with pytest.raises(turnlog.ConfigError, match=r"read-only.*turnlog copy"):
                write("top/1")
    assert files(tmp_path) == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.zstd", "OUT.JSON"])
def test_a_log_file_as_a_target_is_refused_with_a_pointer_to_cat(tmp_path, name):
    with turnlog.open(tmp_path / "a.db") as source, turnlog.open(tmp_path / name) as target:
        plant_old(source)
        with pytest.raises(turnlog.ConfigError, match="turnlog cat STORE ID"):
            turnlog.copy(source, target, "s")
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["old.zip", "old.jsonl"])
def test_a_sessions_folder_that_is_named_like_a_file_stays_one(tmp_path, name):
    with turnlog.open(f"zstd://{tmp_path / name}") as made:
        plant_old(made)
    with turnlog.open(tmp_path / name) as store:
        assert statuses(turnlog.upgrade(store)) == {"s": "upgraded"}


def refused_copy(path, error, complaint):
    with turnlog.open(path.with_name("target")) as target, pytest.raises(error, match=complaint):
        turnlog.copy(turnlog.open(path), target)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", ["../x", "media/../../x", "/etc/x", "..\\x", "C:/x", "C:x"])
def test_a_zip_with_a_path_that_leaves_its_root_is_refused(tmp_path, name):
    refused_copy(zipped(tmp_path / "x.zip", EXPORT | {name: b""}), turnlog.CorruptLogError, "leaves its root")


def test_an_entry_past_the_limit_is_refused_by_its_stated_size(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "x.zip", "w") as file:
        file.writestr("session.v4.jsonl", log("s"))
        file.getinfo("session.v4.jsonl").file_size = archive.MAX_ZIP_ENTRY_BYTES + 1
    refused_copy(path, turnlog.UnsupportedFormatError, "larger than the limit of 4096 MiB")


def test_entries_that_share_their_bytes_are_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "x.zip", "w") as file:
        for name in ("session.v4.jsonl", "subagents/a/session.v4.jsonl"):
            file.writestr(name, log("s") if "/" not in name else b"")
        file.infolist()[1].compress_size = file.infolist()[0].compress_size
    refused_copy(path, turnlog.CorruptLogError, "more bytes than it has")


def test_other_zips_that_cannot_be_read_say_why(tmp_path):
    path = tmp_path / "x.zip"
    refused_copy(zipped(path, EXPORT, zipfile.ZIP_BZIP2), turnlog.UnsupportedFormatError, "Unpack the zip")
    refused_copy(zipped(path, {"photo.png": IMAGE}), turnlog.ConfigError, "no session log")
    folder = {"home/sessions/--p--/s/session.v4.jsonl": log("s")}
    refused_copy(zipped(path, folder), turnlog.ConfigError, "Open it as zip://home/sessions::")
    path.write_bytes(zipped(path, EXPORT).read_bytes()[:-30])
    refused_copy(path, turnlog.CorruptLogError, "damaged or cut short")


@pytest.mark.parametrize("count", [1, 200])
def test_a_changed_byte_refuses_that_session_and_no_other(tmp_path, count):
    path = zipped(tmp_path / "x.zip", EXPORT | {"session.v4.jsonl": log("top/1", count=count)}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"hi 1", b"ho 1", 1))
    with turnlog.open(path) as export, turnlog.open(tmp_path / "a.db") as target:
        [refused] = turnlog.copy(export, target).failures
        assert "Bad CRC-32" in refused.reason
        assert sorted(snapshot(target)) == ["fork", "kid.1"]


@pytest.mark.slow
def test_no_damage_to_a_zip_gives_other_events_or_a_foreign_error(tmp_path):
    sound = zipped(path := tmp_path / "x.zip", {"session.v4.jsonl": log("s")}).read_bytes()
    refusals = 0
    for offset in range(len(sound)):
        path.write_bytes(sound[:offset] + struct.pack("B", sound[offset] ^ 0x81) + sound[offset + 1 :])
        try:
            with turnlog.open(path) as export:
                assert stored(export, export.main_session()) == log("s")
        except turnlog.TurnlogError:
            refusals += 1
    assert refusals > len(sound) / 2


def test_an_id_that_an_export_has_twice_is_refused(tmp_path):
    path = zipped(tmp_path / "x.zip", EXPORT | {"subagents/again/session.v4.jsonl": log("fork", count=2)})
    with turnlog.open(path) as export, turnlog.open(tmp_path / "a.db") as target:
        [refused] = turnlog.copy(export, target).failures
        assert refused.id == "fork" and "more than once" in refused.reason


@pytest.mark.parametrize("scheme", ["", "zstd://"])
def test_a_harnesss_home_means_its_sessions_folder(tmp_path, scheme):
    (tmp_path / "storages").mkdir()
    (tmp_path / "sessions").mkdir()
    with turnlog.open(f"{scheme}{tmp_path}") as home:
        assert (home.location, home.list()) == (str(tmp_path / "sessions"), [])
        plant_old(home)
    assert [info.id for info in turnlog.open(f"{scheme}{tmp_path}").list()] == ["s"]
    assert (tmp_path / "sessions/--work--/s").is_dir()


@pytest.mark.parametrize("name", [".dsh", "named"])
def test_a_home_that_has_no_sessions_yet_gets_them_where_the_harness_looks(tmp_path, monkeypatch, name):
    monkeypatch.setenv("DSH_HOME", str(tmp_path / "named"))
    with turnlog.open(tmp_path / name) as home:
        plant_old(home)
    assert (tmp_path / name / "sessions/--work--/s").is_dir()
    shutil.move(tmp_path / name / "sessions/--work--", tmp_path / name)
    assert turnlog.open(tmp_path / name).location == str(tmp_path / name)  # One with projects is a store itself.


@pytest.mark.slow
def test_show_and_cat_need_no_id_for_a_file(tmp_path):
    single = unpacked(tmp_path, {"a.jsonl": log("s")}) / "a.jsonl"
    assert run("cat", single).stdout.encode().partition(b"\n")[2] == rows(turn(1))
    assert "hi 2" in run("show", FORMS["zip"](tmp_path)).stdout
    with turnlog.open(tmp_path / "a.db") as store:
        plant_old(store)
    assert "Missing argument 'ID'" in run("cat", tmp_path / "a.db", status=2).stderr


@pytest.mark.slow
def test_repair_says_how_to_copy_a_file_first_and_that_works(tmp_path):
    events = turn(1)
    body = rows(events[:5]) + rows(events[4:], 4)  # One row was written twice.
    single = unpacked(tmp_path, {"a.jsonl": header_line("s", 4) + body}) / "a.jsonl"
    advice = f"turnlog copy {single} sessions.db"
    assert advice in run("repair", single).stderr
    assert advice in run("repair", single, "--apply", status=2).stderr
    run("copy", single, "sessions.db", cwd=tmp_path)
    assert "repaired" in run("repair", "sessions.db", "--apply", cwd=tmp_path).stdout


def test_a_dry_run_refuses_a_read_only_store_as_a_real_one_does(tmp_path):
    with turnlog.open(FORMS["unpacked"](tmp_path)) as store, turnlog.open(tmp_path / "a.db") as source:
        plant_old(source)
        for job in (
            lambda: turnlog.copy(source, store, dry_run=True),
            lambda: turnlog.upgrade(store, dry_run=True),
            lambda: turnlog.move(store, cwd="/elsewhere", dry_run=True),
            lambda: turnlog.delete(store, ["top/1"], dry_run=True),
            lambda: turnlog.free_backups(store, dry_run=True),
        ):
            with pytest.raises(turnlog.ConfigError, match="read-only"):
                job()


def test_a_folder_around_an_export_is_refused_with_a_hint_that_keeps_its_subagents(tmp_path):
    export = FORMS["unpacked"](tmp_path)
    with pytest.raises(turnlog.ConfigError, match=r"For an export.*give its zip"):
        turnlog.open(export.parent).list()


def test_an_export_among_other_files_does_not_pass_for_a_folder_of_its_subagents(tmp_path):
    export = FORMS["unpacked"](tmp_path)
    (export / "notes.txt").touch()
    with pytest.raises(turnlog.ConfigError, match="unpacked export, but there are other files"):
        turnlog.open(export).list()
