"""Rules for what single rows hold: their type, and their messages' ids, content and sources."""

from collections import defaultdict, deque
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from turnlog.format import jsontext
from turnlog.format.jsontext import quote
from turnlog.format.repairs.fault import UNKNOWN_TYPE
from turnlog.format.repairs.loading import VOCABULARIES
from turnlog.format.repairs.log import CHUNKS, MESSAGES, OPAQUE, REWIND, Item, Log, has_flat_state, message_of
from turnlog.format.rows import Row, has_surface_fields, messages_in
from turnlog.format.shapes import ANY, TEXT, Scope, Violation, is_text, member, objects_in, one_of, tagged
from turnlog.format.v0.messages import source_variants
from turnlog.format.v3.renames import rename_source
from turnlog.format.v4.turns import Turns

INBOX = "agent/inbox/spliced"
_LISTS = {INBOX: "inserted", "session/title-llm-request": "messages"}
# A source kind that the steps leave alone, for a v4 source on its way through them.
_DISGUISE = "turnlog:disguise"
_REWIND_KIND = "plugin:turnlog-rewind"


def unknown_types(log: Log) -> None:
    """Only the user can say that a session makes sense without an event, and nobody can for part of a conversation."""
    by_type: defaultdict[str, list[Item]] = defaultdict(list)
    for item in log.of_kind(OPAQUE):
        name = item.row["type"]
        if not (name in VOCABULARIES[log.version] or name in log.options.event_types or "ignorable" in item.row):
            by_type[name].append(item)
    for name, items in by_type.items():
        problem = f"the type {quote(name)} is unknown ({len(items)} {'row' if len(items) == 1 else 'rows'})"
        if visible := next((item for item in items if has_surface_fields(item.row)), None):
            log.decline("unknown-message-type", visible, f"{problem}, yet it takes part in the conversation")
        elif any(name == glob or fnmatchcase(name, glob) for glob in log.options.ignore_types):
            log.report(UNKNOWN_TYPE, items[0], problem, "mark it ignorable")
        else:
            log.decline(UNKNOWN_TYPE, items[0], f"{problem}. If the session makes sense without it, use --ignore-type")
        for item in items:
            item.row["ignorable"] = item.is_disguised = True
            item.is_blocked = visible is not None


def bare_strings(log: Log) -> None:
    for item, _, message in _messages(log):
        wrappers = [block for block in objects_in(message.get("content")) if block.get("type") == "tool-result"]
        for holder in (message, *wrappers):
            if type(holder.get("content")) is str:
                holder["content"] = [{"type": "text", "text": holder["content"]}]
                log.report("bare-string", item, "a message's content is a bare string", "wrap it in a text block")


def missing_streams(log: Log) -> None:
    for item in log.of_kind("assistant/message", "assistant/attempt") if log.version >= 2 else ():
        if item.data.get("stream") is None:
            item.data["stream"] = []
            log.report("missing-stream", item, "an answer has no stream", "give it an empty one")


def rewind_markers(log: Log) -> None:
    """Plugins hid history behind an empty assistant message, which may no longer replace anything."""
    for item in log.of_kind("assistant/message"):
        if not item.replaces:
            continue
        message = message_of(item)
        if message.get("content") != []:
            log.decline("edited-answer", item, "an assistant message replaces others, which v4 has no form for")
            continue
        message_id = message["id"] if is_text(message.get("id")) else log.minted_id("message", item)
        data: dict[str, Any] = {"id": message_id, "role": "user", "content": [], "source": {"kind": _REWIND_KIND}}
        item.row |= {"type": "user/message", "data": data}
        item.kind, item.is_disguised = REWIND, True
        action = "hide them behind an empty developer message"
        log.report("rewind-marker", item, "an empty assistant message hides earlier ones", action)


def message_ids(log: Log) -> None:
    twins = _twins(log)
    ids: dict[int | None, Any] = {}
    for item, index, message in _messages(log):
        is_flat = message is item.data and (item.kind != "user/message" or message.keys().isdisjoint(("id", "role")))
        if is_flat and log.version == 0:
            continue  # The first step names it.
        if not is_text(message.get("id")):
            replaced = ids.get(log.replaced_seq(item)) if item.kind == "tool/result" else None
            known = replaced or member(twins.get(id(message)), "id")
            message["id"] = known if is_text(known) else log.minted_id("message", item, index)
            log.report("missing-id", item, "a message has no id", f"give it the id {quote(message['id'])}")
        if "role" not in message and item.kind in (INBOX, "user/message"):
            message["role"] = "user"
            log.report("missing-id", item, "a user's message has no role", "give it the role 'user'")
        ids[item.seq] = message["id"]


def sources(log: Log) -> None:
    relay = {"form": one_of("relay"), "senderSessionId": TEXT}
    old_shape = tagged("kind", {**source_variants(2), "agent-message": relay}, ANY)
    for item, _, message in _messages(log):
        source = message.get("source")
        if type(source) is not dict:
            continue
        kind = source.get("kind")
        if not is_text(kind) or (kind == "plugin" and type(source.get("plugin")) is not str):
            log.decline("nameless-source", item, "a message's source does not say what produced it")
        elif kind == "plugin" and log.version >= 4:
            rename_source(message)
            action = f"name its kind {quote(source['kind'])}"
            log.report("retired-source", item, "a message has the retired source kind 'plugin'", action)
        elif log.version < 3 and not _is_read_by_a_step(item, source):
            try:
                old_shape(source, Scope())
            except Violation as violation:
                rename_source(message)
                carry_source(item, message, source)
                problem = f"a message's source, of kind {quote(kind)}, is not as listed: {violation}"
                log.report("source-shape", item, problem, "carry it into v4 as it is")


def flat_replay_states(log: Log) -> None:
    for item in log.of_kind(CHUNKS, "assistant/message", "assistant/attempt"):
        records = [item.rows[-1]["data"]] if item.kind == CHUNKS else objects_in(item.data.get("stream"))
        source = member(item.data, "message", "source") or item.data.get("provenance")
        holders = list(filter(has_flat_state, objects_in([source, *(record.get("chunk") for record in records)])))
        for holder in holders:
            state = holder["replayState"]
            blocks = {"blocks": state.pop("blocks")} if "blocks" in state else {}
            holder["replayState"] = {"response": state, **blocks}
        if holders and item.kind != CHUNKS:
            action = "move all but its blocks under 'response'"
            log.report("flat-replay-state", item, "the replay state has its early, flat form", action)


def carry_source(item: Item, message: dict[str, Any], v4_source: dict[str, Any]) -> None:
    message["source"] = {"kind": _DISGUISE, "source": v4_source}
    item.is_disguised = True


def drop_disguise(row: Row, turns: Turns) -> None:
    """For a disguised row that has reached v4."""
    for message in messages_in(row):
        kind = member(message, "source", "kind")
        if kind == _DISGUISE:
            message["source"] = message["source"].get("source")
        elif kind == _REWIND_KIND:
            # An empty user message would be sent to the model. An empty developer message is not.
            data = {"turn": turns.turn, "step": turns.step, "message": message | {"role": "developer"}}
            row |= {"type": "developer/message", "data": data}


def _is_read_by_a_step(item: Item, source: dict[str, Any]) -> bool:
    is_legacy_goal = item.kind == "user/message" and source["kind"] == "goal" and "change" in source
    return source["kind"] in ("model", "tool") or source.get("plugin") == "compact" or is_legacy_goal


def _twins(log: Log) -> dict[int, dict[str, Any]]:
    """Input is queued and then sent, and both times it is the same message. Each of the two by the other's `id()`."""
    twins: dict[int, dict[str, Any]] = {}
    queued: defaultdict[bytes, deque[dict[str, Any]]] = defaultdict(deque)
    for item, _, message in _messages(log):
        if item.kind in (INBOX, "user/message"):
            alike = queued[jsontext.dumps([message.get("content"), member(message, "source", "kind")])]
            if item.kind == INBOX:
                alike.append(message)
            elif alike:
                twins |= {id(message): alike[0], id(alike.popleft()): message}
    return twins


def _messages(log: Log) -> Iterator[tuple[Item, int, dict[str, Any]]]:
    for item in log.items:
        if item.kind in MESSAGES:
            yield item, 0, message_of(item)
        elif item.kind in _LISTS:
            for index, message in enumerate(objects_in(item.data.get(_LISTS[item.kind]))):
                yield item, index, message
