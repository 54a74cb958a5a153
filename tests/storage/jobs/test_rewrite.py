"""Moving every project at or below a path."""

import pytest

import turnlog
from tests.cli.running import run
from tests.support.logs import (
    grow,
    grow_old,
    plant,
    plant_old,
    plant_subagent,
    rows,
    snapshot,
    statuses,
    turn,
    types,
)


def projects(store):
    return {info.id: info.header.cwd for info in store.list()}


@pytest.mark.parametrize(
    ("cwd", "old", "new", "moved"),
    [
        ("/home/ann", "/home/ann", "/Users/ann", "/Users/ann"),
        ("/home/ann/a/b", "/home/ann/", "/Users/ann/", "/Users/ann/a/b"),
        ("/home/ann/a b/é", "/home/ann", "C:\\Users\\ann", "C:\\Users\\ann\\a b\\é"),
        ("C:\\Users\\Ann\\Code\\App", "c:/users/ann", "/home/ann", "/home/ann/Code/App"),
        ("C:\\a", "C:\\", "D:/", "D:\\a"),
        ("\\\\server\\share\\a", "\\\\server\\share", "/", "/a"),
        ("/a/D:/b", "/", "C:\\x", "C:\\x\\a\\D:\\b"),
        ("/home/ann/ann/a", "/home/ann/ann", "/home/ann", "/home/ann/a"),
        ("/home/anna", "/home/ann", "/Users/ann", None),
        ("/home/Ann", "/home/ann", "/Users/ann", None),
        ("C:\\home\\ann", "/home/ann", "/Users/ann", None),
    ],
)
def test_a_project_keeps_its_place_below_the_path(tmp_path, cwd, old, new, moved):
    with turnlog.open(tmp_path / "a.db") as store:
        plant(store, "s", 4, turn(1), cwd=cwd)
        assert turnlog.move(store, from_path=old, to_path=new).totals == ({"moved": 1} if moved else {})
        assert projects(store) == {"s": moved or cwd}


def test_each_subagent_goes_by_its_own_project_and_a_second_run_moves_nothing(store):
    subagent = {"parentSession": "s", "origin": "subagent", "delegationDepth": 1}
    plant(store, "s", 4, turn(1), cwd="/a/app")
    plant(store, "inside", 4, turn(1), cwd="/a/lib", **subagent)
    plant(store, "outside", 4, turn(1), cwd="/tmp", **subagent)
    store.create("nowhere").close()
    for totals in ({"moved": 2, "unchanged": 1}, {"unchanged": 3}):
        assert turnlog.move(store, from_path="/a", to_path="/a/old").totals == totals
        assert projects(store) == {"s": "/a/old/app", "inside": "/a/old/lib", "outside": "/tmp", "nowhere": None}


@pytest.fixture
def family(any_store):
    plant(any_store, "s", 4, turn(1), cwd="/old")
    for child, parent in (("kid", "s"), ("sibling", "s"), ("grandkid", "kid")):
        plant(any_store, child, 4, turn(1), cwd="/old", parentSession=parent, origin="subagent", delegationDepth=1)
    plant(any_store, "other", 4, turn(1), cwd="/old")
    return any_store


@pytest.mark.parametrize("in_use", ["s", "kid", "grandkid"])
def test_nothing_of_a_family_is_moved_while_one_of_it_is_in_use(family, in_use):
    if family.location.startswith("s3:"):
        pytest.skip("an object store has no locks")
    with family.resume(in_use):
        with pytest.raises(turnlog.SessionLockedError):
            family.move("s", "/new")
        assert turnlog.move(family, from_path="/old", to_path="/new").totals == {"failed": 4, "moved": 1}
    assert [each for each, cwd in projects(family).items() if cwd == "/new"] == ["other"]
    assert turnlog.move(family, ["s"], cwd="/new").totals == {"moved": 4}


@pytest.mark.parametrize("dry_run", [False, True])
def test_nothing_of_a_family_is_moved_if_one_of_it_cannot_be_read(family, dry_run):
    grow(family, "kid", b"garbage\n" + rows(turn(2), 11))
    report = turnlog.move(family, ["s"], cwd="/new", dry_run=dry_run)
    assert statuses(report) == {"s": "failed", "kid": "refused", "sibling": "failed", "grandkid": "failed"}
    assert "'kid'" in report["s"].reason
    assert set(projects(family).values()) == {"/old"}


@pytest.mark.parametrize(
    "arguments", [{}, {"from_path": "/a"}, {"cwd": "/a", "to_path": "/b"}, {"from_path": "a", "to_path": "/b"}]
)
def test_the_paths_must_be_absolute_and_come_in_a_pair(tmp_path, arguments):
    with turnlog.open(tmp_path / "a.db") as store:
        store.create("s", cwd="/a").close()
        with pytest.raises(turnlog.ConfigError):
            turnlog.move(store, **arguments)


@pytest.mark.slow
def test_the_command(tmp_path):
    with turnlog.open(location := tmp_path / "sessions") as store:
        plant(store, "s", 0, turn(1, version=0), cwd="/home/ann/app")
        assert "both --from and --to" in run("mv", location, "--from", "/home/ann", status=2).stderr
        assert "1 moved" in run("mv", location, "--from", "/home/ann", "--to", "/Users/ann").stdout
        assert projects(store) == {"s": "/Users/ann/app"}


def test_a_whole_store_is_upgraded_with_one_listing_and_one_bad_session_stops_nothing(store, monkeypatch):
    plant_old(store, "parent")
    plant_subagent(store, "kid", "parent")
    plant(store, "new", 4, turn(1))
    plant(store, "bad", 0, turn(2, version=0))
    before, parent = snapshot(store), store.read("parent").events
    monkeypatch.setattr(type(store._backend.index), "children", None)
    expected = {"parent": "upgraded", "kid": "upgraded", "new": "current", "bad": "refused"}
    assert statuses(turnlog.upgrade(store, dry_run=True)) == expected
    assert snapshot(store) == before
    seen = []
    assert (
        statuses(turnlog.upgrade(store, progress=lambda outcome, total: seen.append((outcome.id, total)))) == expected
    )
    assert seen[-1] == ("parent", 4)
    assert store.read("parent").events == parent
    assert turnlog.upgrade(store).totals == {"current": 3, "refused": 1}


def test_an_upgrade_lists_a_subagent_that_started_after_the_jobs_listing(store):
    plant_old(store, "a")
    plant_old(store, "s")

    def start_subagent(outcome, total):
        if outcome.id == "a":
            grow_old(store, "s", 2)
            plant_subagent(store, "kid", "s")

    assert turnlog.upgrade(store, progress=start_subagent).totals == {"upgraded": 2}
    assert types(store.read("s").events)[-1] == "subagent/catalog"
