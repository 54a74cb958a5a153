"""An old parent's catalog, which comes from its subagents' logs."""

import pytest

import turnlog
from tests.format.cases import case, do, each, header
from tests.format.logs import GONE, Log, keep, put
from tests.support import harness

DESCRIBED, INHERIT = do("descriptor"), do("inherit")
KNOWN = {"version": 0, "mode": "continuable", "label": "helper"}
UNKNOWN = {"version": 1, "mode": "unknown"}

# A child, and what its parent comes to list.
ENTRIES = {
    **{f"v{version}": (case(version, DESCRIBED), KNOWN) for version in range(5)},
    "one shot": (case(3, do("descriptor", mode="one-shot", label=GONE)), {"version": 0, "mode": "one-shot"}),
    "descriptor version 1": (case(3, do("descriptor", version=1, mode="one-shot")), KNOWN),
    "descriptor version 4": (case(4, do("descriptor", version=4)), UNKNOWN),
    "descriptor version true": (case(4, do("descriptor", version=True)), UNKNOWN),
    "no descriptor": (case(3), UNKNOWN),
    "two descriptors": (case(3, DESCRIBED, DESCRIBED), UNKNOWN),
    "an inherited descriptor": (case(0, do("descriptor", label="old"), INHERIT, DESCRIBED), KNOWN),
    "only an inherited descriptor": (case(4, DESCRIBED, INHERIT), UNKNOWN),
    "no label": (case(3, do("descriptor", label=GONE)), UNKNOWN),
    "a null label": (case(3, do("descriptor", mode="one-shot", label=None)), UNKNOWN),
    "no provider": (case(3, do("descriptor", provider=GONE)), UNKNOWN),
    "refused by a step": (case(0, DESCRIBED, do("add", "acme/x", {})), UNKNOWN),
    "breaking a v4 rule": (case(4, DESCRIBED, do("start_turn")), UNKNOWN),
}
# The harness lists these as unknown.
KNOWN_TO_US = {
    "a version 2 descriptor": (case(0, do("descriptor", version=2)), KNOWN),
    "read as far as v3": (case(3, DESCRIBED, do("start_turn")), KNOWN),
}

CHILD, DEPARTING_CHILD = case(3, DESCRIBED), case(0, do("descriptor", version=2))
LISTED_AS_UNKNOWN = do("catalog", "kid", **UNKNOWN, label=GONE)
# What the parent has stored, its child, and the verdict.
STORED = {
    "agreeing": (do("catalog"), CHILD, "ok"),
    "another label": (do("catalog", label="other"), CHILD, "refused"),
    "another mode": (do("catalog", mode="one-shot"), CHILD, "refused"),
    "another time": (do("catalog", childCreatedAt=1), case(3), "refused"),
    "against an unknown child": (do("catalog", label="other"), case(3), "ok"),
    "against what only we can read": (do("catalog", label="other"), DEPARTING_CHILD, "ok"),
    "unknown, as the harness has it": (LISTED_AS_UNKNOWN, DEPARTING_CHILD, "ok"),
    "unknown, though the harness knows": (LISTED_AS_UNKNOWN, CHILD, "departs"),
}


def child_of(parent_id, entry, child_id="kid", **members):
    log = entry.log(child_id)
    log.header |= {"parentSession": parent_id, "origin": "subagent"} | members
    return log


def catalog(session):
    return [event.data for event in session.events if event.type == "subagent/catalog"]


def put_family(root, name):
    stored, child, _ = STORED[name]
    parent = case(3, stored).log(name)
    parent.edit("data.childId", f"kid {name}")
    put(root, parent)
    put(root, child_of(name, child, f"kid {name}"))


@each(ENTRIES | KNOWN_TO_US)
def test_a_child_is_listed_as_far_as_its_log_says(tmp_path, name):
    child, entry = (ENTRIES | KNOWN_TO_US)[name]
    put(tmp_path, Log(0))
    put(tmp_path, child_of("s", child))
    with turnlog.open(tmp_path) as store:
        assert catalog(store.read("s")) == [entry | {"childId": "kid", "childCreatedAt": 500}]


@each(STORED)
def test_a_stored_entry_is_compared_with_the_child(tmp_path, name):
    put_family(tmp_path, name)
    with turnlog.open(tmp_path) as store:
        if STORED[name][2] == "refused":
            with pytest.raises(turnlog.UnsupportedFormatError, match="contradicts that session"):
                store.read(name)
            return
        assert len(catalog(store.read(name))) == 1
        [outcome] = turnlog.verify(store, [name])
        assert outcome.status == ("needs-repair" if STORED[name][2] == "departs" else "ok")


def test_only_subagents_are_appended_by_age_and_then_by_utf16_order(store):
    parent = case(3, do("catalog", "z"), INHERIT, do("catalog", "deleted")).log()
    keep(store, parent)
    for child_id, created_at in (("\uff00", 2), ("😀", 2), ("z", 1)):
        keep(store, child_of("s", CHILD, child_id, createdAt=created_at))
    keep(store, child_of("z", CHILD, "grandchild"))
    keep(store, case(4, header(parentSession="s")).log("fork"))
    session = store.read("s")
    assert [entry["childId"] for entry in catalog(session)] == ["z", "deleted", "z", "😀", "\uff00"]
    assert session.events[-1].time == parent.rows[-1]["time"]


def test_a_v4_parent_gains_nothing(store):
    keep(store, Log(4))
    keep(store, child_of("s", CHILD))
    assert store.read("s").events == ()


def test_sessions_that_are_each_others_subagents_are_read(store):
    keep(store, child_of("b", CHILD, "a"))
    keep(store, child_of("a", CHILD, "b"))
    assert [entry["childId"] for entry in catalog(store.read("a"))] == ["b"]


@pytest.mark.slow
@harness.needs_harness
def test_the_harness_agrees(tmp_path):
    put(tmp_path, Log(0))
    for name, (child, _) in (ENTRIES | KNOWN_TO_US).items():
        put(tmp_path, child_of("s", child, name))
    for name in STORED:
        put_family(tmp_path, name)
    answers = harness.read(tmp_path, "s", *STORED)
    listed = {event["data"].pop("childId"): event["data"] for event in answers.pop("s")["events"]}
    entries = {name: entry for name, (_, entry) in ENTRIES.items()} | dict.fromkeys(KNOWN_TO_US, UNKNOWN)
    assert listed == {name: entry | {"childCreatedAt": 500} for name, entry in entries.items()}
    assert {name: it["ok"] for name, it in answers.items()} == {name: it[2] == "ok" for name, it in STORED.items()}
