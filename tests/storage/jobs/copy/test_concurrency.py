"""Copying while the source changes, or the copy is killed."""

import os
from pathlib import Path

import pytest

import turnlog
from tests.support.logs import (
    go_on,
    grow,
    plant,
    plant_old,
    plant_subagent,
    rows,
    snapshot,
    statuses,
    turn,
    turns,
    write_to_backup,
)
from tests.support.meanwhile import just_before
from turnlog.jobs.copy import session as copying
from turnlog.jobs.copy.apply import Transfer


def test_a_parent_is_copied_after_the_subagents_that_its_events_depend_on(folder, store):
    plant_old(folder, "a")
    plant_subagent(folder, "kid", "a")
    order = []
    turnlog.copy(folder, store, progress=lambda outcome, total: order.append(outcome.id))
    assert order == ["kid", "a"]


@pytest.mark.slow
@pytest.mark.parametrize("moment", [(copying, "compare"), (Transfer, "_rows_between")])
@pytest.mark.parametrize("change", ["repaired", "upgraded", "shortened"])
def test_a_source_that_is_replaced_in_mid_copy_is_followed(folder, store, moment, change):
    if change == "repaired":
        plant(folder, "s", 4, turn(1))
        more = rows([event for event in turn(2) if event["type"] != "tool/result"], 10)
    else:
        padding = b" " * (40 if change == "shortened" else 0)  # Stands for chunks, which upgrading folds.
        plant(folder, "s", 0, rows(turns(1, version=0)).replace(b'":', b'":' + padding))
        more = rows(turn(2, version=0), 9)
    turnlog.copy(folder, store)
    grow(folder, "s", more)
    with just_before(*moment, lambda: folder.repair("s", apply=True) if change == "repaired" else folder.upgrade("s")):
        assert statuses(turnlog.copy(folder, store)) == {"s": "updated"}
    assert snapshot(store) == snapshot(folder)


def test_a_killed_copy_does_not_hide_that_a_backup_without_a_record_was_written_to(folder, store):
    plant_old(folder)
    folder.upgrade("s")
    turnlog.copy(folder, store, backups=False)
    Path(folder.stat("s").location).with_name("turnlog.json").unlink()  # As if the harness had upgraded it.
    os.utime(folder.stat("s").location, (1e9, 1e9))
    write_to_backup(folder, age=-1)
    go_on(store)
    with just_before(Transfer, "_with_record", KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        turnlog.copy(store, folder)
    assert [backup.changed for backup in folder.backups("s")] == [True]
