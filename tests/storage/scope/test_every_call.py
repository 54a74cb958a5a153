"""Every call of a scoped store, and every job, with another owner's id. A new one fails here until it has a row."""

import asyncio
import inspect
import json
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import turnlog
import turnlog.aio
from tests.support.attachments import image_block, png
from tests.support.logs import note, plant_old, snapshot, statuses, turn

SECRET, IMAGE = "only for seven", png(7)
BLOCK = image_block(IMAGE)

# Each of these must answer for another owner's session exactly as for one that does not exist.
CALLS = {
    "append": lambda store, id: store.append(id, [note(1)], at=0),
    "attach": lambda store, id: store.attach(id, b"a file"),
    "backups": lambda store, id: store.backups(id),
    "cursor": lambda store, id: store.cursor(id),
    "delete": lambda store, id: store.delete(id),
    "events": lambda store, id: store.events(id),
    "fork": lambda store, id: store.fork(id),
    "label": lambda store, id: store.label(id, {"user": "8"}),
    "messages": lambda store, id: store.messages(id),
    "move": lambda store, id: store.move(id, "/elsewhere"),
    "open_raw": lambda store, id: store.open_raw(id),
    "read": lambda store, id: store.read(id),
    "read_raw": lambda store, id: store.read_raw(id),
    "repair": lambda store, id: store.repair(id, apply=True, salvage=True),
    "resume": lambda store, id: store.resume(id),
    "rewrite_events": lambda store, id: turnlog.rewrite_events(store, id, lambda event: None),
    "rollback": lambda store, id: store.rollback(id, force=True),
    "stat": lambda store, id: store.stat(id),
    "subagents": lambda store, id: store.subagents(id),
    "summary": lambda store, id: store.summary(id),
    "transcript": lambda store, id: store.transcript(id),
    "upgrade": lambda store, id: store.upgrade(id),
    "watch": lambda store, id: store.watch(id),
}
# The same for the jobs. `other` is an empty store without a scope.
JOBS = {
    "copy": lambda store, ids, other: turnlog.copy(store, other, ids),
    "delete": lambda store, ids, other: turnlog.delete(store, ids or [info.id for info in store.list()]),
    "follow": lambda store, ids, other: first_pass(store, other, ids),
    "free_backups": lambda store, ids, other: turnlog.free_backups(store, ids),
    "move": lambda store, ids, other: turnlog.move(store, ids or ["mine"], cwd="/elsewhere"),
    "redact": lambda store, ids, other: turnlog.redact(store, SECRET, ids),
    "repair": lambda store, ids, other: turnlog.repair(store, ids, apply=True),
    "search": lambda store, ids, other: turnlog.search(store, SECRET, ids, backups=True),
    "upgrade": lambda store, ids, other: turnlog.upgrade(store, ids),
    "usage": lambda store, ids, other: turnlog.Report(turnlog.usage(store, ids).failures),
    "verify": lambda store, ids, other: turnlog.verify(store, ids),
}
# These have a test of their own below.
MAKING = {"create", "create_raw"}
LISTING = {"find", "list", "main_session", "totals"}
BY_CONTENT = {"fetch_attachments", "read_attachment", "stream_attachment"}
# These tell nothing of any session.
OF_THE_STORE = {"close", "exists", "is_read_only", "is_sessions_folder", "location", "require_open"}
OF_THE_STORE |= {"scope", "scoped"}


def first_pass(source, target, ids):
    stop = threading.Event()
    report = next(iter(turnlog.follow(source, target, ids, stop=stop)))
    stop.set()
    return report


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_every_call_and_job_is_covered():
    covered = CALLS.keys() | MAKING | LISTING | BY_CONTENT | OF_THE_STORE
    functions = {name for name in turnlog.__all__ if inspect.isfunction(getattr(turnlog, name))}
    assert public(turnlog.Store) <= covered and public(turnlog.aio.AsyncStore) <= covered
    assert functions - {"open", "settings_of"} == JOBS.keys() | (covered - public(turnlog.Store))


@pytest.fixture
def whole(any_store):
    """A store in which user 7 has a chat with an image, a subagent and an upgraded log, and user 8 has a chat."""
    seven, eight = any_store.scoped({"user": "7"}), any_store.scoped({"user": "8"})
    with seven.create("theirs", cwd="/work") as writer, writer.turn(system=SECRET) as said:
        said.user([SECRET, writer.attach(IMAGE)])
    seven.create("helper", parent_session="theirs", origin="subagent", delegation_depth=1, cwd="/work").close()
    plant_old(any_store, "old")
    any_store.label("old", {"user": "7"})
    seven.upgrade("old")
    with eight.create("mine", cwd="/work") as writer:
        writer.extend(turn(1))
    assert seven.messages("theirs") and seven.read_attachment(BLOCK) == IMAGE  # So that every cache has them.
    return any_store


def of_seven(store):
    logs = {key: value for key, value in snapshot(store).items() if key != "mine"}
    return logs, [dict(store.summary(each).labels) for each in logs], store.read_attachment(BLOCK)


def answer(call, session_id):
    """What a caller learns from a call, with the id left out."""
    try:
        result = call(session_id)
        result = next(result) if hasattr(result, "__next__") else result
    except turnlog.TurnlogError as error:
        result = type(error).__name__, str(error)
    return repr(result).replace(session_id, "ID")


@pytest.mark.parametrize("is_in_use", [False, True])
def test_another_owners_session_is_not_found(whole, is_in_use):
    eight = whole.scoped({"user": "8"})
    writer = whole.scoped({"user": "7"}).resume("theirs") if is_in_use else None
    before = of_seven(whole)
    for name, call in CALLS.items():
        expected = answer(lambda id, call=call: call(eight, id), "missing")
        assert "SessionNotFoundError" in expected or expected == "[]", name
        for session_id in ("theirs", "helper", "old"):
            assert answer(lambda id, call=call: call(eight, id), session_id) == expected, name
    assert of_seven(whole) == before
    if writer:
        writer.append(**note(1))


def test_nor_by_asyncio(whole):
    async def learn(store, call):
        result = call(store, "theirs")
        return await anext(result) if hasattr(result, "__anext__") else await result

    before, eight = of_seven(whole), turnlog.aio.AsyncStore(whole).scoped({"user": "8"})
    assert asyncio.run(learn(eight, CALLS["subagents"])) == []
    for name in (CALLS.keys() & public(eight)) - {"subagents"}:
        with pytest.raises(turnlog.SessionNotFoundError):
            asyncio.run(learn(eight, CALLS[name]))
    assert of_seven(whole) == before


def test_jobs_take_only_the_owners_sessions(whole, tmp_path):
    before, eight = of_seven(whole), whole.scoped({"user": "8"})
    with turnlog.open(tmp_path / "other.db") as other:
        for name, job in sorted(JOBS.items(), key=lambda item: item[0] == "delete"):
            report = job(eight, ["missing", "theirs", "old"], other)
            assert len({(each.status, each.reason) for each in report}) == 1 and len(report.failures) == 3, name
            assert {each.id for each in job(eight, None, other)} <= {"mine"}, name
        assert [info.id for info in other.list()] == ["mine"]
    assert of_seven(whole) == before and eight.list() == []


@pytest.mark.slow
def test_a_jobs_workers_have_the_scope_too(whole, tmp_path):
    with turnlog.open(tmp_path / "other.db") as other, ProcessPoolExecutor(1, get_context("spawn")) as executor:
        report = turnlog.copy(whole.scoped({"user": "8"}), other.scoped({"team": "a"}), executor=executor)
        assert statuses(report) == {"mine": "copied"}
        assert other.summary("mine").labels == {"user": "8", "team": "a"}


def test_its_id_is_taken(whole, tmp_path):
    before, eight = of_seven(whole), whole.scoped({"user": "8"})
    header = whole.read("theirs").header.to_dict()
    for exist_ok in (False, True):
        with pytest.raises(turnlog.SessionExistsError, match="the id is taken"):
            eight.create("theirs", exist_ok=exist_ok)
    with pytest.raises(turnlog.SessionExistsError, match="the id is taken"):
        eight.create_raw(header)
    with pytest.raises(turnlog.SessionExistsError, match="the id is taken"):
        eight.fork("mine", child_id="theirs")
    with pytest.raises(turnlog.SessionNotFoundError):
        eight.create("cuckoo", parent_session="theirs", origin="subagent", delegation_depth=1)
    with turnlog.open(tmp_path / "other.db") as other:
        turnlog.copy(whole, other, ["theirs"])
        assert not turnlog.copy(other, eight, ["theirs"], keep_both=True)["theirs"].ok
    assert of_seven(whole) == before and [info.id for info in eight.list()] == ["mine"]


def test_lists_leave_it_out(whole):
    eight = whole.scoped({"user": "8"})
    assert eight.totals() is None
    assert [info.id for info in eight.list()] == [found.id for found in eight.find(limit=1)] == ["mine"]
    assert eight.find(turnlog.Filter(labels={"user": "7"})) == []
    assert eight.main_session() is None
    assert [row["session"] for row in turnlog.usage(eight, by=["session"])] == ["mine"]


def test_knowing_a_digest_does_not_give_its_content(whole, tmp_path):
    eight = whole.scoped({"user": "8"})
    with pytest.raises(turnlog.AttachmentNotFoundError):
        eight.read_attachment(BLOCK)
    with pytest.raises(turnlog.AttachmentNotFoundError):
        next(eight.stream_attachment(BLOCK))
    with pytest.raises(turnlog.InvalidEventError), eight.resume("mine") as writer, writer.turn() as said:
        said.user([BLOCK])
    row = json.dumps(BLOCK, separators=(",", ":")).encode() + b"\n"
    with turnlog.open(tmp_path / "other.db") as other:
        other.create("s").close()
        assert other.fetch_attachments("s", row, source=eight)
        assert eight.fetch_attachments("mine", row, source=other)
    with pytest.raises(turnlog.AttachmentNotFoundError):
        eight.read_attachment(BLOCK)
    assert eight.read_attachment(eight.attach("mine", IMAGE)) == IMAGE
    eight.delete("mine")
    assert whole.read_attachment(BLOCK) == IMAGE
