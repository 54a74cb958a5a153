import shutil
import threading
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import (
    EXAMPLES,
    all_stored,
    files,
    go_on,
    grow,
    grow_old,
    header_line,
    note,
    plant,
    plant_old,
    plant_subagent,
    rows,
    saved_tails,
    snapshot,
    statuses,
    stored,
    turn,
    turns,
)
from tests.support.meanwhile import just_before
from turnlog.jobs.copy.apply import Transfer


@pytest.fixture
def source(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}/source") as store:
        yield store


def copy(source, target, **how):
    return turnlog.copy(source, target, **how)["s"].status


def copy_without_reading(source, target, monkeypatch, **how):
    with monkeypatch.context() as patch:
        for store in (source, target):
            patch.setattr(store._backend, "read", None)
        return copy(source, target, **how)


@pytest.mark.slow
@pytest.mark.parametrize("upgrade", [False, True])
def test_the_examples_read_the_same_from_every_backend(any_store, upgrade):
    with turnlog.open(EXAMPLES) as examples:
        assert turnlog.copy(examples, any_store, upgrade=upgrade).totals == {"copied": 7}
        for info in examples.list():
            assert any_store.read(info.id) == examples.read(info.id)
            assert all_stored(any_store, info.id)[0] == stored(examples, info.id)
            assert any_store.stat(info.id).stored_version == (4 if upgrade else info.stored_version)
        assert turnlog.copy(examples, any_store, upgrade=upgrade).totals == {"unchanged": 7}
    assert all(outcome.ok and not outcome.notes for outcome in turnlog.verify(any_store))


def test_every_generation_and_the_fork_metadata_go_along(source, store):
    plant_old(source, count=2, parentSession="p", seedLength=9)
    source.upgrade("s")
    source.move("s", "/new")
    turnlog.copy(source, store)
    assert snapshot(store) == snapshot(source)
    assert store._backend.stat("s").fork == source._backend.stat("s").fork
    store.rollback("s")
    assert store.stat("s").header.cwd == "/work"


@pytest.mark.parametrize("tail", [b'{"type":"tu', b"debris\n\n\0\0"])
def test_a_torn_tail_is_saved_beside_the_rows(source, store, tail):
    plant(source, "s", 4, turn(1))
    whole = stored(source, "s")
    with open(source.stat("s").location, "ab") as file:
        file.write(tail)
    turnlog.copy(source, store)
    assert (stored(store, "s"), saved_tails(store, "s")) == (whole, [tail])


def test_rows_that_we_refuse_are_carried_but_damaged_bytes_and_foreign_versions_are_not(tmp_path, store):
    with turnlog.open(tmp_path / "zstd") as source:
        plant(source, "refused", 0, b"garbage\n" + rows(turn(2, version=0)))
        for session_id in ("sound", "damaged"):
            plant_old(source, session_id, count=3)
        path = Path(source.stat("damaged").location)
        path.write_bytes(path.read_bytes()[:-9] + b"\xff" * 9)
        newer = path.parents[1] / "newer" / "session.v5.jsonl.zstd"
        newer.parent.mkdir()
        newer.write_bytes(turnlog.backends.zstd.frames.compress(header_line("newer", 5)) + b"garbage")
        for dry_run in (True, False):
            report = turnlog.copy(source, store, upgrade=True, dry_run=dry_run)
            expected = {"sound": "copied", "refused": "not-upgraded", "damaged": "refused", "newer": "refused"}
            assert statuses(report) == expected
            assert store.exists() != dry_run
        assert "newer harness" in report["newer"].reason
        assert [info.id for info in store.list()] == ["refused", "sound"]
        assert all_stored(store, "refused") == all_stored(source, "refused")
        assert turnlog.copy(source, store, upgrade=True)["refused"] == report["refused"]


def test_naming_a_session_takes_its_subagents(source, store):
    plant_old(source)
    plant_subagent(source, "kid", "s")
    source.fork("s", child_id="fork")
    assert statuses(turnlog.copy(source, store, ["s", "typo"])) == {"s": "copied", "kid": "copied", "typo": "failed"}
    assert store.read("s") == source.read("s")


def test_stores_that_are_missing_the_same_or_of_the_other_encoding_are_refused(source, tmp_path):
    with turnlog.open(tmp_path / "target") as target, pytest.raises(turnlog.ConfigError):
        turnlog.copy(source, target)
    assert list(tmp_path.iterdir()) == []
    plant_old(source)
    before = files(tmp_path)
    with turnlog.open(EXAMPLES) as examples, turnlog.open(f"zstd://{source.location}") as other_encoding:
        for pair in ((source, source), (examples, other_encoding)):
            with pytest.raises(turnlog.ConfigError):
                turnlog.copy(*pair)
    assert files(tmp_path) == before


def test_only_the_new_rows_of_a_grown_session_are_written(source, any_store, monkeypatch):
    plant_old(source)
    copy(source, any_store)
    assert copy_without_reading(source, any_store, monkeypatch) == "unchanged"
    grow_old(source, "s", 2)
    assert copy(source, any_store, dry_run=True) == "updated"
    with monkeypatch.context() as patch:
        patch.setattr(turnlog.jobs.copy.apply, "stage_verbatim", None)
        assert copy(source, any_store) == "updated"
    assert snapshot(any_store) == snapshot(source)
    assert copy_without_reading(source, any_store, monkeypatch) == "unchanged"


def test_a_target_with_no_record_of_the_copy_is_compared(source, tmp_path):
    plant_old(source)
    with turnlog.open(shutil.copytree(source.location, tmp_path / "twin")) as twin:
        assert copy(source, twin) == "unchanged"
        assert snapshot(twin) == snapshot(source)


@pytest.mark.slow
@pytest.mark.parametrize("upgrade", [False, True])
@pytest.mark.parametrize("backups", [False, True])
def test_a_target_with_writes_of_its_own_is_never_touched(source, store, monkeypatch, upgrade, backups):
    how = {"upgrade": upgrade, "backups": backups}
    plant_old(source)
    copy(source, store, **how)
    with store.resume("s") as writer:
        writer.extend(turn(2, says="here"))
    before = snapshot(store)
    assert copy(source, store, **how) == copy_without_reading(source, store, monkeypatch, **how) == "ahead"
    grow_old(source, "s", 2, says="there")
    report = turnlog.copy(source, store, **how)
    assert (report["s"].status, report.ok) == ("diverged", False)
    assert snapshot(store) == before


def test_a_different_session_of_the_same_id_is_never_overwritten(source, store):
    plant(source, "s", 4, turns(2, says="one"))
    plant(store, "s", 4, turns(1, says="two"))
    before = snapshot(store)
    assert copy(source, store) == "diverged"
    assert snapshot(store) == before


@pytest.mark.slow
@pytest.mark.parametrize("backups", [False, True])
def test_an_old_log_that_grew_or_got_a_subagent_is_upgraded_afresh(source, any_store, monkeypatch, backups):
    how = {"upgrade": True, "backups": backups}
    plant_old(source)
    copy(source, any_store, **how)
    for change in (lambda: plant_subagent(source, "kid", "s"), lambda: grow_old(source, "s", 2)):
        change()
        assert copy(source, any_store, **how) == "updated"
        assert any_store.read("s") == source.read("s")
        assert all_stored(any_store, "s")[:-1] == ([stored(source, "s")] if backups else [])
        assert copy_without_reading(source, any_store, monkeypatch, **how) == "unchanged"


@pytest.mark.slow
@pytest.mark.parametrize("upgrade", [False, True])
def test_the_target_follows_a_source_that_is_resumed_moved_and_rolled_back(source, store, upgrade):
    plant_old(source)
    copy(source, store, upgrade=upgrade)
    grow_old(source, "s", 2)
    for change in (lambda s: go_on(source, s), lambda s: source.move(s, "/new"), source.rollback):
        change("s")
        assert copy(source, store, upgrade=upgrade) == "updated"
        assert snapshot(store) == snapshot(source)


def test_a_verbatim_copy_can_be_upgraded_by_a_later_run_and_stays_so(source, store):
    plant_old(source)
    assert [copy(source, store, upgrade=upgrade) for upgrade in (False, True, False)] == [
        "copied",
        "updated",
        "unchanged",
    ]
    assert (store.stat("s").stored_version, len(store.backups("s"))) == (4, 1)


def test_a_store_is_not_copied_onto_itself_through_a_link(store, location, tmp_path):
    plant_old(store)
    (tmp_path / "link").symlink_to(tmp_path)
    linked = location.replace(str(tmp_path), f"{tmp_path}/link")
    with turnlog.open(linked) as same, pytest.raises(turnlog.ConfigError, match="same store"):
        turnlog.copy(store, same, upgrade=True, backups=False)


def test_a_session_with_logs_of_both_encodings_is_not_copied(source, store, tmp_path):
    plant(source, "s", 4, turn(1))
    with turnlog.open(f"zstd://{tmp_path}/stale") as stale:
        copy(source, stale)
        grow(source, "s", rows(turn(2), 10))
        shutil.copy(stale.stat("s").location, Path(source.stat("s").location).parent)
    assert (copy(source, store), store.list()) == ("refused", [])


@pytest.mark.parametrize("upgraded", ["before", "by the copy"])
def test_a_copy_follows_a_move_whose_backups_have_been_freed(source, store, upgraded):
    plant_old(source)
    if upgraded == "before":
        source.upgrade("s")
    copy(source, store, upgrade=True)
    source.move("s", "/new")
    turnlog.free_backups(source)
    assert [copy(source, store, upgrade=True) for _ in range(2)] == ["updated", "unchanged"]
    assert (store.read("s"), len(store.backups("s"))) == (source.read("s"), 2)


def test_a_copy_does_not_undo_the_targets_own_move(source, store):
    plant_old(source)
    source.upgrade("s")
    copy(source, store)
    store.move("s", "/new")
    turnlog.free_backups(store)
    copy(source, store)
    assert store.stat("s").header.cwd == "/new"


def test_a_folder_of_other_things_is_no_source_but_may_become_a_target(source, tmp_path):
    plant_old(source)
    (tmp_path / "home" / ".dsh").mkdir(parents=True)
    with turnlog.open(tmp_path / "home") as home:
        assert not home.exists()
        for use in (home.list, lambda: home.read("s"), lambda: turnlog.copy(home, source)):
            with pytest.raises(turnlog.ConfigError, match="other files, but no sessions"):
                use()
        assert copy(source, home) == "copied"
        home.delete("s")
    with turnlog.open(tmp_path / "home") as emptied:
        assert emptied.list() == []


@pytest.mark.slow
def test_a_mirror_keeps_up_with_a_writer(source, store):
    stop = threading.Event()

    def write():
        with writer:
            for number in range(150):
                writer.extend([note("x" * 9000 + str(number))])
        stop.set()

    writer = source.create("s")
    thread = threading.Thread(target=write)
    thread.start()
    reports = list(turnlog.follow(source, store, interval=0.001, stop=stop))
    thread.join()
    assert all(report.ok for report in reports)
    assert (snapshot(store), saved_tails(store, "s")) == (snapshot(source), [])


def test_a_target_in_use_is_reported_and_caught_up_with_later(source, store):
    plant(source, "s", 4, turn(1))
    copy(source, store)
    grow(source, "s", rows(turn(2), 10))
    with store._backend.claim("s"):
        assert copy(source, store) == "failed"
    assert copy(source, store) == "updated"


def test_a_doubled_session_is_reported_on_either_side_and_stops_nothing(source, store):
    for session_id in ("s", "z"):
        plant_old(source, session_id)
    turnlog.copy(source, store)
    folder = Path(source.stat("s").location).parent
    shutil.copytree(folder, Path(source.location, "--elsewhere--", "s"))
    grow_old(store, "z", 2)
    for pair, expected in (((source, store), ["refused", "ahead"]), ((store, source), ["diverged", "updated"])):
        report = turnlog.copy(*pair)
        assert [outcome.status for outcome in report] == expected
        assert "more than once" in report["s"].reason


def test_a_target_that_is_ahead_still_gets_the_rows_that_the_source_rolled_back(source, any_store):
    plant_old(source)
    copy(source, any_store)
    for side in (source, any_store):
        with side.resume("s") as writer:
            writer.extend(turn(2, says=side.location))
    source.rollback("s", force=True)
    before = all_stored(any_store, "s")
    assert [copy(source, any_store) for _ in range(2)] == ["updated", "ahead"]
    assert all_stored(any_store, "s") == [all_stored(source, "s")[0], *before]


@pytest.mark.parametrize("change", [lambda store: store.upgrade("s"), lambda store: store.move("s", "/new")])
def test_freeing_the_sources_backups_does_not_make_it_diverge(source, any_store, change):
    plant_old(source)
    copy(source, any_store)
    original = stored(source, "s")
    change(source)
    turnlog.free_backups(source)
    assert copy(source, any_store) == "updated"
    assert all_stored(any_store, "s") == [original, stored(source, "s")]


def test_an_upgraded_copy_that_has_lost_its_end_is_not_ahead(source, store):
    plant_old(store, count=2)
    copy(store, source, upgrade=True, backups=False)
    path = Path(source.stat("s").location)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-3]))
    assert copy(store, source, upgrade=True, backups=False) == "updated"
    assert source.read("s").events == store.read("s").events


def test_a_backup_that_the_target_has_lost_is_copied_again(source, store):
    plant_old(store)
    copy(store, source, upgrade=True)
    Path(source.backups("s")[0].location).unlink()
    assert copy(store, source, upgrade=True) == "updated"
    assert all_stored(source, "s")[0] == stored(store, "s")


def test_naming_the_event_types_gives_a_refused_upgrade_another_try(source, store):
    plant(source, "s", 3, [*turn(1, version=3), {"type": "mine/own", "data": {}}])
    assert copy(source, store, upgrade=True) == "not-upgraded"
    with turnlog.open(source.location, event_types=["mine/own"]) as informed:
        assert copy(informed, store, upgrade=True) == "updated"


def test_a_damaged_backup_is_named_as_the_obstacle(source, store):
    plant_old(source)
    source.upgrade("s")
    Path(backup := source.backups("s")[0].location).write_bytes(b"")
    assert f"Move {backup} out" in turnlog.copy(source, store)["s"].reason


def test_a_copy_of_no_such_session_makes_no_target(source, store):
    plant_old(source)
    assert not turnlog.copy(source, store, ["typo"]).ok
    assert not store.exists()


def test_a_copy_that_the_target_would_refuse_to_read_is_not_unchanged(source, store):
    plant_old(store)
    copy(store, source)
    with turnlog.open(f"zstd://{source.location}") as other_encoding, pytest.raises(turnlog.ConfigError):
        copy(store, other_encoding)
    Path(source.location, "--work--").rename(Path(source.location, "--elsewhere--"))
    assert copy(store, source) == "diverged"


def test_a_location_in_place_of_a_store_is_refused(source):
    for job in (lambda: turnlog.copy(source, "target.db"), lambda: turnlog.upgrade("sessions")):
        with pytest.raises(turnlog.ConfigError, match="open returns, not a str"):
            job()


def test_recheck_reports_that_it_gave_a_file_back_its_name(tmp_path):
    with turnlog.open(tmp_path / "a.db") as source, turnlog.open(tmp_path / "sessions") as target:
        with source.create("s") as writer, writer.turn(system="") as turn:
            turn.user([writer.attach(b"tea,3", name="prices.csv")])
        turnlog.copy(source, target)
        next(tmp_path.rglob("prices.csv")).unlink()
        assert turnlog.copy(source, target, recheck=True).totals == {"updated": 1}
        assert turnlog.verify(target).ok


@pytest.mark.parametrize("was_copied", [True, False], ids=["copied", "planted"])
def test_a_mirror_follows_its_rewritten_source_after_a_copy_died_while_appending(any_store, folder, was_copied):
    plant(folder, "s", 4, turn(1))
    turnlog.copy(folder, any_store) if was_copied else plant(any_store, "s", 4, turn(1))
    folder.append("s", turn(2), at=len(turn(1)))
    with just_before(Transfer, "_with_record", KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        turnlog.copy(folder, any_store)
    assert stored(any_store, "s") == stored(folder, "s")
    folder.append("s", turn(3), at=len(turns(2)))
    folder.move("s", "/new")
    turnlog.free_backups(folder)
    assert turnlog.copy(folder, any_store).totals == {"updated": 1}
    assert stored(any_store, "s") == stored(folder, "s")
