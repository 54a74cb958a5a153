"""What later releases of the harness add to v4 opens, and what they might add is never taken for damage."""

import random
import string

import pytest

import turnlog
from tests.format.cases import case, do, each, edit, header
from tests.format.logs import GONE, LATER_TYPES, ROUTE, Log, call, image, keep, put, restore, text
from tests.format.scenes import SCENES, TOOL
from turnlog.format.v4.turns import NOT_STARTED, NOT_STARTED_TEXT


def v4(*steps):
    return case(4, *steps)


def named(child_id="kid", **more):
    return do("catalog", child_id, **{"version": 3, "name": "checker"} | more)


def forked(**members):
    """Make what came before inherited, from a session that nothing names."""

    def step(log):
        log.inherit()
        del log.header["parentSession"]
        log.header |= members

    return step


USER = do("user")
OPENS = {
    **{kind: v4(do("add", kind, {"cwd": "/w"}), USER) for kind in sorted(LATER_TYPES)},
    "a named subagent": v4(named()),
    "an external one without a label": v4(named(mode="external", label=GONE, name="a" * 32)),
    "entries of every version": v4(
        do("catalog", "a", name="checker"),
        do("catalog", "b", version=1, mode="unknown"),
        do("catalog", "c", version=2, mode="external"),
        named(),
    ),
    "a name that was inherited too": v4(named(), do("catalog", version=9), forked(), named()),
    "a fork with its ancestors' markers": v4(do("delivery", sessionId="a"), do("delivery", sessionId="b"), forked()),
    "a side conversation": v4(USER, forked(origin="side"), USER),
}
DAMAGED = {
    "no name": (v4(named(name=GONE)), "lacks name"),
    "the name lead": (v4(named(name="lead")), "'lead'"),
    "a name with a line feed": (v4(named(name="a\n")), "subagent's name"),
    "a long name": (v4(named(name="a" * 33)), "subagent's name"),
    "a name twice": (v4(named("a"), named("b")), "two subagents have the name"),
    "a named one-shot": (v4(named(mode="one-shot")), "data.version"),
    "a version below 0": (v4(named(version=-1)), "data.version"),
    "a mode that is no string": (v4(named(mode=7)), "data.mode"),
    "an op that is no string": (v4(do("user", surfaceOp={"op": 1})), "surfaceOp.op"),
    "an unknown key in place of data": (v4(USER, edit("body", {}), edit("data", GONE)), "lacks data"),
    "another's marker after the cut": (v4(forked(), do("delivery", sessionId="a")), "another session"),
    "another's marker in no fork": (v4(do("delivery", sessionId="a")), "another session"),
}


def setting(path, row=-1):
    return lambda word: edit(path, word, row)


def adding(path, row=-1):
    return lambda word: edit(f"{path}.{word}".lstrip("."), True, row)


def naming(step):
    """For a list whose unknown value is not a word, so that the message cannot name it."""
    return lambda word: step


def rewrite_first(log):
    log.user(**log.replacing(log.user()))


def add_default(word):
    def step(log):
        log.edit(f"data.header.config.{word}", 1)
        log.edit(f"data.header.adapterDefaults.{word}", True)

    return step


def stand_in(cause):
    def step(log):
        log.assistant([call()])
        message_id = f"{cause}-tool-result-c1-{log.seq}"
        log.result("c1", [text(NOT_STARTED_TEXT)], error=NOT_STARTED, message_id=message_id)

    return step


DEFAULTS = do("request", config=ROUTE | {"maxTokens": 9}, adapterDefaults={"maxTokens": True})
OFFLOAD = do("user", [image()]), do("add", "image/offload", {"targets": [{"seq": 3, "imageIndexes": [0]}]})
TITLE = USER, do("add", "session/title", {"title": "T", "messageSeqs": [], "source": {"kind": "user"}})
TITLES = SCENES["titles"][0]
COMMAND = (
    do("add", "command/run", {"commandId": "x"}),
    do("add", "command/done", {"commandId": "x", "kind": "success", "sourceEventSeq": 0}),
)
# For each closed list, a sound log, and what puts a given word outside the list.
NEWER = {
    "origin": (v4(), lambda word: header(origin=word)),
    "header keys": (v4(), lambda word: header(**{word: {"any": [None]}})),
    "cwd": (v4(), lambda word: header(cwd=f"{word}://host/project")),
    "types": (v4(do("add", "plan/mode", {})), setting("type")),
    "envelope keys": (v4(USER), adding("")),
    "envelope keys of bookkeeping": (v4(*TITLE), adding("")),
    "surfaceOp": (v4(USER), setting("surfaceOp")),
    "op": (v4(USER), lambda word: edit("surfaceOp", {"op": word, "after": 2})),
    "members of a replacement": (v4(rewrite_first), adding("surfaceOp")),
    "catalog version": (v4(named()), naming(edit("data", {"version": 4}))),
    "catalog mode": (v4(named()), setting("data.mode")),
    "catalog mode in a fork": (v4(forked(), do("catalog")), setting("data.mode")),
    "catalog kind": (v4(named()), lambda word: edit("data", {"version": 3, "kind": word, "childId": "c", "name": "n"})),
    "request reason": (v4(do("request")), setting("data.reason")),
    "adapter defaults": (v4(DEFAULTS), add_default),
    "media type": (v4(do("system", [image()])), setting("data.message.content.0.attachment.mediaType")),
    "members of an offload": (v4(*OFFLOAD), adding("data")),
    "members of its target": (v4(*OFFLOAD), adding("data.targets.0")),
}
NEWER_OR_FAULTY = {
    "user role": (v4(USER), setting("data.role")),
    "developer role": (v4(do("developer")), setting("data.message.role")),
    **{
        f"{name} {path}": (entry, setting(f"data.message.{path}"))
        for name, entry in {"system": v4(), "assistant": v4(do("assistant")), "tool": v4(do("tool_round"))}.items()
        for path in ("role", "source.kind")
    },
    **{
        f"title request {path}": (v4(TITLES), setting(f"data.messages.0.{path}", -3))
        for path in ("role", "source.kind", "content.0.type")
    },
    "title request of two blocks": (v4(TITLES), naming(edit("data.messages.0.content", [text(), text()], -3))),
    "title from nothing": (v4(*TITLE), naming(edit("data.source.kind", "import"))),
    "title from a plugin's message": (v4(TITLES), naming(edit("data.source.kind", "im", 3))),
    "command that cites": (v4(*COMMAND), setting("data.kind")),
    "adapter default false": (v4(DEFAULTS), naming(edit("data.header.adapterDefaults.maxTokens", False))),
    "deferLoading": (v4(do("request", tools=[TOOL])), naming(edit("data.header.tools.0.deferLoading", False))),
    "startsSeries": (v4(do("request")), naming(edit("data.startsSeries", False))),
    "ignorable": (v4(USER), naming(edit("ignorable", False))),
    "stand-in id": (v4(stand_in("interrupted")), naming(edit("data.message.id", "skipped-tool-result-c1-4"))),
    "stand-in error": (v4(stand_in("forked")), naming(edit("data.error.name", "Skipped"))),
    "stand-in sentence": (v4(stand_in("interrupted")), naming(edit("data.message.content.0.text", "Skipped."))),
    "surface types": (v4(do("add", "plan/mode", {})), naming(edit("surfaceOp", "append"))),
    "offloaded types": (v4(do("developer", [image()])), naming(OFFLOAD[1])),
    "forms of a citation": (v4(USER), lambda word: edit("sourceEventSeqs", [{word: 0}])),
}


def outside(entry, change, chance):
    """A log with an unknown value, perhaps in its last row, and the word that a message about it must name."""
    log, word = entry.log(), "x" + "".join(chance.choices(string.ascii_lowercase, k=8))
    restore(log)
    change(word)(log)
    for _ in range(chance.randrange(3)):
        log.add("plan/mode", {})
    return log, word if word in bytes(log).decode() else ""


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*.jsonl*")}


@each(OPENS)
def test_a_later_log_opens_is_left_alone_and_survives_copying_and_continuing(name, tmp_path):
    log = OPENS[name].log()
    put(tmp_path / "in", log)
    with turnlog.open(tmp_path / "in") as source, turnlog.open(tmp_path / "out.db") as target:
        assert [event.to_dict() for event in source.read("s").events] == log.rows
        assert source.repair("s", apply=True).status == "sound"
        assert turnlog.copy(source, target, upgrade=True).ok and turnlog.verify(target).ok
        with target.resume("s") as writer, writer.turn() as turn:
            turn.user("More")
        assert {"type": "session", **target.read("s").header.to_dict()} == log.header
    assert list(files(tmp_path / "in").values()) == [bytes(log)]


@each(DAMAGED)
def test_a_missing_member_a_wrong_type_or_a_broken_rule_is_still_damage(name):
    entry, rule = DAMAGED[name]
    with pytest.raises(turnlog.CorruptLogError, match=rule):
        restore(entry.log())


@pytest.mark.parametrize("seed", range(2))
@each(NEWER)
def test_an_unknown_value_is_named_as_newer_and_nothing_changes_the_log(name, seed, tmp_path):
    chance = random.Random(f"{name} {seed}")
    log, word = outside(*NEWER[name], chance)
    if seed:  # What a newer harness allows may break our other rules too, in ways that repair knows.
        log.add("turn/start", {"turn": 7})
    put(tmp_path, log)
    before = files(tmp_path)
    with turnlog.open(tmp_path) as store:
        for use in (store.read, store.messages, store.resume, store.cursor, store.fork, store.open_raw):
            with pytest.raises(turnlog.UnsupportedFormatError, match=f"{word}.*newer harness.*Upgrade turnlog"):
                use("s")
        assert store.repair("s", apply=True).status == "declined"
        if name != "types":  # A plugin's type leaves the same trace.
            assert store.repair("s", apply=True, salvage=True, ignore_types=["*"]).status == "declined"
        assert not turnlog.verify(store).ok
    assert files(tmp_path) == before


@each(NEWER_OR_FAULTY)
def test_where_a_plugin_leaves_the_same_trace_both_causes_are_named_and_repair_says_what_it_assumes(name, tmp_path):
    log, word = outside(*NEWER_OR_FAULTY[name], random.Random(name))
    put(tmp_path, log)
    with turnlog.open(tmp_path) as store:
        with pytest.raises(turnlog.UnsupportedFormatError, match=f"{word}.*newer harness or a faulty plugin.*repair"):
            store.read("s")
        outcome = store.repair("s", apply=True)
        if outcome.status == "declined":
            assert list(files(tmp_path).values()) == [bytes(log)]
        else:
            assert any("assuming that no newer harness" in fault.action for fault in outcome.faults)
            store.read("s")


def test_repair_says_what_it_assumes_of_a_third_queue(tmp_path):
    put(tmp_path, v4(do("queue", target="later")).log())
    with turnlog.open(tmp_path) as store:
        store.read("s")
        [fault] = store.repair("s").faults
    assert "assuming that no newer harness" in fault.action


@pytest.mark.parametrize("step", [edit("actor", "x"), edit("data.role", "critic"), named()], ids=range(3))
def test_an_old_version_does_not_grow(step):
    with pytest.raises(turnlog.TurnlogError, match="turnlog repair") as refused:
        restore(case(3, USER, step).log())
    assert "newer" not in str(refused.value)


def test_an_old_fork_must_still_name_its_parent_to_inherit_a_marker():
    with pytest.raises(turnlog.UnsupportedFormatError, match="another session"):
        restore(case(3, do("delivery", sessionId="a"), forked()).log())


def test_a_newer_header_is_listed_copied_and_deleted_but_never_made(store, tmp_path):
    log = Log(origin="scheduled", workspaceId={"id": None})
    keep(store, log)
    [info] = store.list()
    assert (info.status, {"type": "session", **info.header.to_dict()}) == ("unsupported", log.header)
    with turnlog.open(f"jsonl://{tmp_path}/mirror") as mirror:
        assert turnlog.copy(store, mirror).ok
        assert list(files(tmp_path / "mirror").values()) == [bytes(log)]
    store.delete("s")
    with pytest.raises(turnlog.InvalidEventError, match="unknown origin"):
        store.create(origin="scheduled")
    assert store.list() == []


def test_a_checkpoint_remembers_the_names_of_subagents(location):
    entry = {"version": 3, "childCreatedAt": 1, "mode": "external", "name": "checker"}
    with turnlog.open(location) as store, store.create("s") as writer:
        writer.append("subagent/catalog", entry | {"childId": "a"})
        writer.extend([{"type": "plan/mode", "data": {}}] * 200)
    with turnlog.open(location) as store, store.resume("s") as writer:
        with pytest.raises(turnlog.InvalidEventError, match="two subagents have the name"):
            writer.append("subagent/catalog", entry | {"childId": "b"})
        writer.append("subagent/catalog", entry | {"childId": "b", "name": "other"})
