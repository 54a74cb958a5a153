"""Moving a session whose log has changed its directory."""

import pytest

import turnlog
from tests.format.repairs.logs import Log, put


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_move_says_where_a_session_goes_on_working(store, dry_run):
    changes = {"stays": [], "left": ["/new", "/work/tree"], "arrived": ["/work/tree", "/new"]}
    for id, directories in changes.items():
        log = Log(4, id).exchange("What is workspace-root/change?", "An event.")
        for directory in directories:
            log.add("workspace-root/change", {"cwd": directory})
        put(store, log)

    report = turnlog.move(store, from_path="/work", to_path="/new", dry_run=dry_run)

    assert report.totals == {"moved": 3}
    assert [(each.id, "'/work/tree'" in each.notes[0]) for each in report if each.notes] == [("left", True)]
