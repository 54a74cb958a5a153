"""Whole sessions, with their images and subagents, between turnlog and the official harness."""

import io
import shutil
import time
from itertools import pairwise

import pytest
from PIL import Image

import turnlog
from tests.cli.running import run, statuses
from tests.support import harness
from tests.support.attachments import add_turn, has, png
from tests.support.home import export, images_in, prompt_with, running_in
from tests.support.scripted_model import Reply

pytestmark = [harness.needs_harness, pytest.mark.slow]

PICTURE = png(200)
DELEGATION = Reply(calls=(("subagent", {"description": "Count the colours", "prompt": "Count."}),))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A home in which the harness has made a session with an image and a subagent, and that session's id."""
    home, project = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("project")
    with running_in(home, project, [DELEGATION]) as (client, model):
        session_id = client.run(prompt_with(PICTURE)).session_id
        deadline = time.monotonic() + 60
        while "finished" not in str(model.requests[-1]["messages"]):  # The subagent works in the background.
            assert time.monotonic() < deadline
            time.sleep(0.05)
    return home, session_id


def contents(location):
    with turnlog.open(location) as store:
        return {info.id: (info.header, store.read(info.id).events) for info in store.list()}


def images_sent_on_continuing(home, session_id):
    with turnlog.open(home / "sessions") as store:
        cwd = store.stat(session_id).header.cwd
    with running_in(home, cwd) as (client, model):
        assert client.resume_session(session_id).run("And now?").finish_reason == "completed"
    return images_in(model.requests[-1])


@pytest.mark.server
def test_a_session_goes_through_every_kind_of_store_and_is_continued_with_its_image(
    written, tmp_path, postgres_url, s3_url
):
    home, session_id = written
    second = tmp_path / "second"
    (second / "sessions").mkdir(parents=True)
    stops = [str(stop) for stop in (home, tmp_path / "a.db", postgres_url, s3_url, tmp_path / "a.zip", second)]
    for source, target in pairwise(stops):
        assert list(statuses("copy", source, target, session_id).values()) == ["copied", "copied"]
    assert "2 ok" in run("verify", second).stdout
    assert contents(second) == contents(home)
    assert images_sent_on_continuing(second, session_id) == [PICTURE]


def test_a_zip_that_the_harness_exported_has_the_events_and_the_image_of_its_source(written, tmp_path):
    home = shutil.copytree(written[0], tmp_path / "home", symlinks=True)
    (archive := tmp_path / "export.zip").write_bytes(export(home, written[1]))
    assert len(contents(archive)) == 2
    assert contents(archive) == contents(home)
    with turnlog.open(archive) as source, turnlog.open(tmp_path / "a.db") as target:
        assert turnlog.copy(source, target).totals == {"copied": 2}
        assert has(target, PICTURE) == [True]


def test_deleting_the_harnesss_session_deletes_its_image(written, tmp_path):
    home = shutil.copytree(written[0], tmp_path / "home", symlinks=True)
    assert len(list(home.glob("attachments/v1/objects/*/*"))) == 1
    run("rm", home / "sessions", written[1], "--yes")
    assert list(home.glob("attachments/v1/objects/*/*")) == []


def test_the_harness_continues_a_session_to_which_python_attached_images_and_a_file(tmp_path):
    contents, turned = [], Image.Exif()
    turned[0x0112] = 6
    for kind, options in [("PNG", {}), ("JPEG", {}), ("JPEG", {"exif": turned}), ("WEBP", {}), ("GIF", {})]:
        Image.new("RGB", (30, 20), "teal").save(file := io.BytesIO(), kind, **options)
        contents.append(file.getvalue())
    with turnlog.open(tmp_path / "sessions") as store, store.create("s", cwd=tmp_path) as writer, writer.turn() as turn:
        turn.user([*map(writer.attach, contents), writer.attach(b"a, b", name="table.csv")])
        turn.assistant("Five pictures and a table.")
    with running_in(tmp_path, tmp_path) as (client, model):
        assert client.resume_session("s").run("And now?").finish_reason == "completed"
    assert len(images_in(model.requests[-1])) == 5
    [path] = tmp_path.glob("attachments/v1/files/*/*/table.csv")
    assert str(path) in str(model.requests[-1]["messages"])
    assert path.read_bytes() == b"a, b"


def test_the_harness_ignores_attachments_inside_a_folder(tmp_path):
    with turnlog.open(tmp_path / "backup") as store:
        add_turn(store, "s", 1, PICTURE)
        store.attach("s", b"not a log", name="session.v4.jsonl")
    assert list(harness.listing(tmp_path / "backup")) == ["s"]
    assert harness.read(tmp_path / "backup")["s"]["ok"]
