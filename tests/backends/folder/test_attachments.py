"""Where a sessions folder keeps attachments, and what else of a harness's home turnlog touches."""

import errno
import os
import shutil
import stat

import pytest

import turnlog
from tests.support.attachments import add_turn, has, image_block, png, turn_with
from tests.support.logs import plant, plant_old, rows, turn
from tests.support.meanwhile import just_before
from turnlog.backends import osfiles
from turnlog.backends.contract import create_store
from turnlog.backends.testing import AttachmentConformance
from turnlog.backends.testing.attachments import add, ref_to

RED = png(255)


class TestInAHome(AttachmentConformance):
    @pytest.fixture
    def location(self, tmp_path):
        return f"{tmp_path}/home/sessions"


class TestInAnyOtherFolder(AttachmentConformance):
    @pytest.fixture
    def location(self, tmp_path):
        return f"{tmp_path}/backup"


class TestWithoutHardLinks(TestInAHome):
    @pytest.fixture(autouse=True)
    def no_links(self, monkeypatch):
        monkeypatch.setattr(osfiles, "link", lambda source, target: False)


@pytest.fixture
def home(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/sessions") as store:
        yield store


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_home_has_them_in_the_harnesss_layout_and_each_content_is_one_file(home, tmp_path):
    add_turn(home, "s", 1, RED)
    home.attach("s", RED, name="red.png", as_file=True)
    place = f"{ref_to(RED).digest[:2]}/{ref_to(RED).digest}"
    names = [f"file-objects/{place}", f"files/{place}/red.png", f"objects/{place}"]
    assert files_in(tmp_path / "attachments/v1") == names
    statuses = [os.stat(tmp_path / "attachments/v1" / name) for name in names]
    assert len({status.st_ino for status in statuses}) == 1
    assert os.name != "posix" or stat.S_IMODE(statuses[0].st_mode) == 0o400
    home.delete("s")
    assert set(files_in(tmp_path / "attachments")) <= {"turnlog/lock"}


@pytest.mark.parametrize("name", ["../../../../../escaped", "{}/escaped", "..", "a/b"])
def test_a_name_from_a_log_never_leads_out_of_its_folder(home, tmp_path, name):
    create_store(home._backend)
    digest = add(home._backend.attachments, "s", b"x", name.format(tmp_path)).digest
    outside_ours = [path for path in files_in(tmp_path) if not path.startswith("attachments/turnlog/")]
    assert outside_ours == [f"attachments/v1/file-objects/{digest[:2]}/{digest}"]


def test_a_delete_frees_them_though_the_disk_is_too_full_for_a_hold(home, tmp_path):
    add_turn(home, "s", 1, RED)
    shutil.rmtree(tmp_path / "attachments/turnlog")
    with just_before(
        osfiles, "make_folder", OSError(errno.ENOSPC, "No space left"), lambda path: "turnlog" in path[-7:]
    ):
        assert turnlog.delete(home, ["s"]).ok
    assert has(home, RED) == [False]


@pytest.mark.parametrize("name", ["sessions", "backup"])
def test_they_are_found_in_an_archive_of_the_folder(tmp_path, name):
    with turnlog.open(tmp_path / "home" / name) as original:
        add_turn(original, "s", 1, RED, b"a file")
        plant(original, "lacking", 4, turn_with(1, image_block(png(0))))
    archive = shutil.make_archive(tmp_path / "home", "zip", tmp_path / "home")
    with turnlog.open(f"zip://{name}::{archive}") as source, turnlog.open(tmp_path / "a.db") as target:
        assert [outcome.status for outcome in turnlog.copy(source, target)] == ["incomplete", "copied"]
        assert turnlog.verify(target, ["s"]).ok


def damaged(store):
    plant(store, "s", 4, rows(turn(1)) + rows(turn(1))[-200:].partition(b"\n")[2])


def upgraded(store):
    plant_old(store)
    store.upgrade("s")


@pytest.mark.parametrize(
    ("prepare", "change", "stays"),
    [
        (damaged, lambda store: store.repair("s", apply=True), False),
        (upgraded, lambda store: store.rollback("s"), False),
        (upgraded, lambda store: store.delete("s"), False),
        (damaged, lambda store: store.repair("s"), True),
        (upgraded, lambda store: store.resume("s").close(), True),
        (upgraded, turnlog.free_backups, True),
    ],
    ids=["repair", "rollback", "delete", "dry repair", "resume", "free backups"],
)
def test_the_projection_cache_goes_when_the_log_is_replaced(home, tmp_path, prepare, change, stays):
    prepare(home)
    (cache := tmp_path / "storages/session_projcache/sessions").mkdir(parents=True)
    for name in ("s.json", "other.json"):
        (cache / name).write_text("{}")
    change(home)
    assert files_in(cache) == ["other.json", "s.json"][: 1 + stays]
