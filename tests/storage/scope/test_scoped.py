"""What a scoped store makes, shares and costs."""

import pytest

import turnlog
from benchmarks.proxy import Proxy
from tests.support.attachments import add_turn, png
from tests.support.logs import ids, note, plant_old, plant_subagent, statuses, turn
from tests.support.s3 import record_requests
from tests.support.secrets import MARKER, SECRET, holders

SEVEN = {"user": "7"}


def chat(store, session_id, labels=None):
    with store.create(session_id, labels=labels, exist_ok=True) as writer, writer.turn(system="Be brief.") as said:
        said.user("Hello")
        store.messages(session_id, last=20)
        said.assistant("Good day.")


def test_all_that_it_makes_has_its_labels(any_store, tmp_path):
    seven = any_store.scoped(SEVEN)
    chat(seven, "chat")
    seven.create("titled", labels={"title": "T"}).close()
    seven.fork("chat", child_id="fork")
    seven.create("helper", parent_session="chat", origin="subagent", delegation_depth=1).close()
    with turnlog.open(tmp_path / "other.db") as other:
        chat(other, "copied")
        assert turnlog.copy(other, seven).ok
    labels = {found.id: found.labels for found in any_store.find()}
    assert labels == dict.fromkeys(["chat", "fork", "helper", "copied"], SEVEN) | {"titled": SEVEN | {"title": "T"}}
    assert "helper" not in {found.id for found in seven.find(turnlog.Filter(subagents=False))}


def test_it_cannot_change_its_labels(store):
    seven = store.scoped(SEVEN)
    seven.create("s", labels=SEVEN).close()
    for refused in (
        lambda: seven.label("s", {"user": "8"}),
        lambda: seven.label("s", {"user": None}),
        lambda: seven.create("t", labels={"user": "8"}),
        lambda: seven.scoped({"user": "8"}),
    ):
        with pytest.raises(turnlog.InvalidEventError, match="scoped by the label"):
            refused()
    seven.label("s", {"user": "7", "topic": "food"})
    assert [(found.id, found.labels) for found in store.find()] == [("s", SEVEN | {"topic": "food"})]


@pytest.mark.parametrize("labels", [{}, {"user": None}, {"user": 7}, None])
def test_a_failed_lookup_does_not_give_everyones_sessions(store, labels):
    with pytest.raises(turnlog.InvalidEventError):
        store.scoped(labels)


def test_a_scope_narrows(store):
    team = store.scoped({"team": "a"})
    team.create("shared").close()
    team.scoped(SEVEN).create("own").close()
    store.scoped(SEVEN).create("private").close()
    assert (ids(team), ids(team.scoped(SEVEN))) == (["own", "shared"], ["own"])


def test_a_session_that_changes_hands_is_lost_to_its_first_owner(any_store):
    seven = any_store.scoped(SEVEN)
    seven.create("s").close()
    seven.append("s", [note(1)], at=0)
    cursor = seven.cursor("s")
    any_store.label("s", {"user": "8"})
    for call in (
        lambda: seven.append("s", [note(2)], at=1),
        lambda: seven.append("s", [note(2)], at=cursor),
        lambda: seven.messages("s"),
        lambda: seven.resume("s"),
    ):
        with pytest.raises(turnlog.SessionNotFoundError):
            call()
    any_store.scoped({"user": "8"}).append("s", [note(3)], at=1)
    with pytest.raises(turnlog.SessionNotFoundError):
        list(cursor.read())


def test_a_copy_from_an_outdated_mirror_does_not_hand_a_session_back(store, tmp_path):
    chat(store.scoped(SEVEN), "s")
    with turnlog.open(tmp_path / "mirror.db") as mirror, turnlog.open(tmp_path / "second.db") as second:
        for owner in "89":
            assert turnlog.copy(store, mirror).ok and turnlog.copy(mirror, second).ok
            assert second.summary("s").labels == store.summary("s").labels
            store.label("s", {"user": owner})
            chat(store.scoped({"user": owner}), "s")
            assert turnlog.copy(mirror, store).ok
            assert store.summary("s").labels == {"user": owner}
        mirror.label("s", {"user": "10"})
        assert turnlog.copy(mirror, store).ok
        assert store.summary("s").labels == {"user": "10"}


def test_closing_it_closes_only_its_own_writers(store):
    seven = store.scoped(SEVEN)
    with store.scoped(SEVEN) as closed:
        closed.create("a")
    seven.resume("a")
    with pytest.raises(turnlog.BackendError, match="closed"):
        closed.create("b")
    store.close()
    with pytest.raises(turnlog.BackendError, match="closed"):
        seven.create("b")
    with turnlog.open(store.settings.url) as again:
        again.resume("a").close()


def test_it_reads_the_attachments_of_its_sessions_in_a_new_process(any_store):
    [block] = add_turn(any_store.scoped(SEVEN), "s", 1, png(1))
    any_store.scoped(SEVEN).fork("s", child_id="fork")
    any_store.delete("s")
    with turnlog.open({"url": any_store.settings.url, "options": any_store.settings.options}) as other:
        assert other.scoped(SEVEN).read_attachment(block) == png(1)
        other.scoped(SEVEN).delete("fork")
        with pytest.raises(turnlog.AttachmentNotFoundError):
            other.read_attachment(block)


def test_no_id_names_the_holder_of_another_sessions_uploads(store):
    with pytest.raises(turnlog.InvalidEventError, match="cannot end in"):
        store.scoped(SEVEN).create("s8\0pending")


def send_file(store, session_id):
    with store.create(session_id) as writer, writer.turn() as said:
        said.user([block := writer.attach(f"KEY={SECRET}".encode(), name=".env")])
    return block


def test_it_redacts_its_attached_file_and_learns_nothing_of_another_owners_copy(any_store):
    seven, eight = any_store.scoped(SEVEN), any_store.scoped({"user": "8"})
    old, _ = send_file(seven, "s7"), send_file(eight, "s8")
    assert [(each.id, each.status) for each in turnlog.redact(seven, [SECRET])] == [("s7", "redacted")]
    [new] = seven.messages("s7")[-1]["content"]
    assert seven.read_attachment(new) == f"KEY={MARKER}".encode()
    assert holders(any_store) == ["s8"]
    with pytest.raises(turnlog.AttachmentNotFoundError):
        seven.read_attachment(old)


@pytest.mark.parametrize(
    "remove",
    [
        lambda store: store.delete("s7"),
        lambda store: turnlog.delete(store, ["s7"]),
        lambda store: turnlog.redact(store, [SECRET], ["s7"]),
        lambda store: store.label("s7", {"user": "9"}),
    ],
)
def test_it_loses_a_file_that_another_process_takes_from_its_session(store, remove):
    seven = store.scoped(SEVEN)
    block, _ = send_file(seven, "s7"), send_file(store.scoped({"user": "8"}), "s8")
    seven.create("next").close()
    with turnlog.open(store.settings.url) as other:
        remove(other)
    with pytest.raises(turnlog.InvalidEventError):
        seven.append("next", [note([block])], at=0)
    with pytest.raises(turnlog.AttachmentNotFoundError):
        seven.read_attachment(block)


def test_it_loses_an_image_that_it_has_sent_to_a_model(store):
    seven = store.scoped(SEVEN)
    add_turn(store.scoped({"user": "8"}), "s8", 1, png(1))
    with seven.create("s7") as writer, writer.turn() as said:
        said.user([block := writer.attach(png(1))])
        said.messages()
        assert seven.read_attachment(block) == png(1)
    with turnlog.open(store.settings.url) as other:
        other.delete("s7")
    with pytest.raises(turnlog.AttachmentNotFoundError):
        seven.read_attachment(block)


def test_it_finds_and_mends_its_log_in_another_encoding_than_the_folders(tmp_path):
    with turnlog.open(f"zstd://{tmp_path}/sessions") as folder, turnlog.open(f"jsonl://{tmp_path}/plain") as plain:
        chat(folder, "a")
        chat(folder, "b")
        chat(plain.scoped(SEVEN), "s")
    (tmp_path / "plain/_no-cwd/s").rename(tmp_path / "sessions/_no-cwd/s")
    with turnlog.open(tmp_path / "sessions") as store:
        seven = store.scoped(SEVEN)
        assert statuses(turnlog.verify(seven)) == {"s": "needs-repair"}
        assert statuses(turnlog.repair(seven, apply=True)) == {"s": "repaired"}
        assert turnlog.verify(store).ok


def test_an_old_log_has_the_same_events_in_every_scope(store):
    plant_old(store, "s")
    plant_subagent(store, "unlabelled", "s")
    store.label("s", SEVEN)
    assert store.scoped(SEVEN).read("s").events == store.read("s").events


def test_a_configuration_cannot_name_a_scope(tmp_path):
    with pytest.raises(turnlog.ConfigError, match="scope"):
        turnlog.open({"url": str(tmp_path), "scope": SEVEN})


def costs(store, store_for_request, session_id, count):
    """What a new chat, its next request, and an append with a read add to `count()`."""
    marks = [count()]
    for _ in range(2):
        chat(store_for_request(), session_id, SEVEN)
        marks.append(count())
    length = len(store.read(session_id).events)
    before = count()
    store_for_request().append(session_id, turn(3), at=length)
    store_for_request().messages(session_id, last=2)
    return marks[1] - marks[0], marks[2] - marks[1], count() - before


def assert_scope_is_free(store, count):
    for session_id in ("warm", "measured"):  # The first round makes the store, and opens its connections.
        plain = costs(store, lambda: store, session_id, count)
        scoped = costs(store, lambda: store.scoped(SEVEN), f"{session_id} of seven", count)
    assert all(ours <= theirs for ours, theirs in zip(scoped, plain, strict=True)), (scoped, plain)


def test_a_request_takes_no_further_round_trip_to_postgres(postgres_url):
    with Proxy(postgres_url) as proxy, turnlog.open(proxy.url) as store:
        assert_scope_is_free(store, lambda: proxy.totals()["round_trips"])


def test_nor_a_further_request_to_s3(s3_url, monkeypatch):
    # Otherwise the counts would depend on how fast the server happens to be.
    monkeypatch.setattr("turnlog.backends.objects.journal._FREE_LOOK_SECONDS", float("inf"))
    with turnlog.open(s3_url) as store:
        assert_scope_is_free(store, record_requests(store._backend).__len__)
