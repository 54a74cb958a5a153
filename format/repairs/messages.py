"""Rules that look at one row at a time: its type, and the ids, content and sources of its messages."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from turnlog.format import jsontext
from turnlog.format.jsontext import quote
from turnlog.format.repairs.fault import UNKNOWN_TYPE, Fault
from turnlog.format.repairs.loading import VOCABULARIES
from turnlog.format.repairs.log import CHUNKS, MESSAGES, OPAQUE, Item, Log
from turnlog.format.repairs.replacements import REWIND_SOURCE
from turnlog.format.repairs.sendable import SENT_WHOLE, has_flat_state, is_ignored
from turnlog.format.rows import Row, has_surface_fields, messages_in
from turnlog.format.shapes import ANY, TEXT, Scope, Violation, is_text, member, objects_in, one_of, tagged
from turnlog.format.v0.messages import source_variants
from turnlog.format.v2.payloads import BLOCK_TYPES
from turnlog.format.v3.renames import edit_payload, rename_source
from turnlog.format.v4.turns import Turns

INBOX = "agent/inbox/spliced"
_LISTS = {INBOX: "inserted", "session/title-llm-request": "messages"}
# A source kind that the steps leave alone, for a v4 source on its way through them.
_DISGUISE = "turnlog:disguise"
_ANTHROPIC_KEYS = {"tool_use_id": "toolCallId", "is_error": "isError"}


def unknown_types(log: Log) -> None:
    """Mark the events of unknown types ignorable, if the user has named those types and they are no messages."""
    by_type: defaultdict[str, list[Item]] = defaultdict(list)
    for item in log.of_kind(OPAQUE):
        name = item.row["type"]
        if not (name in VOCABULARIES[log.version] or name in log.options.event_types or "ignorable" in item.row):
            by_type[name].append(item)
    for name, items in by_type.items():
        problem = f"the type {quote(name)} is unknown ({len(items)} {'row' if len(items) == 1 else 'rows'})"
        if visible := next((item for item in items if has_surface_fields(item.row)), None):
            log.decline("unknown-message-type", visible, f"{problem}, yet it takes part in the conversation")
        else:
            action = "mark it ignorable" if is_ignored(name, log.options.ignore_types) else None
            log.faults.append(Fault(UNKNOWN_TYPE, items[0].fault_seq, problem, action, name))
        for item in items:
            item.row["ignorable"] = item.is_disguised = True
            item.is_declined = visible is not None


def gathered_results(log: Log) -> None:
    """Give each result a row of its own, where a row has several, as a message of Anthropic's API does."""
    # Nothing tells which of its results a shortened version stands for.
    shortened = {original for item in log.of_kind("tool/result") for original in (item, *item.hides) if item.hides}
    further: dict[Item, list[Item]] = {}
    for item in log.of_kind("tool/result"):
        blocks = member(item.data, "message", "content")
        if item in shortened or type(blocks) is not list or len(blocks) < 2:
            continue
        if all(member(block, "type") == "tool_result" and is_text(block.get("tool_use_id")) for block in blocks):
            first, *others = (_message_for(item.message, block) for block in blocks)
            item.data["message"] = first
            numbers = {key: item.data[key] for key in ("turn", "step") if key in item.data}
            for index, message in enumerate(others, 1):
                message["id"] = log.new_id("message", item, index)
                added = log.new_item("tool/result", numbers | {"message": message}, item, surfaceOp="append")
                further.setdefault(item, []).append(added)
            log.report("foreign-result", item, f"a row has {len(blocks)} results", "give each a row of its own")
    log.items = [each for item in log.items for each in (item, *further.get(item, ()))]
    for item in log.items if further else ():
        item.hides = [each for hidden in item.hides for each in (hidden, *further.get(hidden, ()))]


def _message_for(gathered: dict[str, Any], block: dict[str, Any]) -> dict[str, Any]:
    shared = {key: value for key, value in gathered.items() if key not in _ANTHROPIC_KEYS.values()}
    source = shared["source"] if type(shared.get("source")) is dict else {}
    return shared | {"source": source | {"callId": block["tool_use_id"]}, "content": [block]}


def result_wrappers(log: Log) -> None:
    """Give each result that is wrapped in a block the shape of v3, respelling Anthropic's `tool_result` block."""
    for item in log.of_kind("tool/result"):
        message = item.message
        match message.get("content") if message is not item.data else None:
            case [{"type": "tool_result"} as block]:
                own = {_ANTHROPIC_KEYS.get(key, key): value for key, value in block.items() if value is not None}
                message["content"] = [{"content": []} | own | {"type": "tool-result"}]
                log.report("foreign-result", item, "a result is an Anthropic tool_result block", "respell it")
            case [{"type": "tool-result"}] if log.version >= 4:
                log.report("retired-shape", item, "a result has the shape of v3", "convert it as the upgrade does")
            case _:
                continue
        # A plugin may have given the message some of the members of v4 as well.
        outer = {key: message.pop(key) for key in ("toolCallId", "isError") if key in message}
        message |= {"role": "user", "content": [outer | message["content"][0]]}


def unwrap_results(log: Log) -> None:
    """In v4, convert the results that have the shape of v3, as the upgrade does. It needs their ids to be in order."""
    for item in log.of_kind("tool/result") if log.version >= 4 else ():
        if item.message.get("role") == "user":
            with suppress(Violation):  # Converting the log will say what is wrong.
                edit_payload(item.row, Scope())


def content_blocks(log: Log) -> None:
    """Make each message's content a list of blocks, and each tool call's arguments a string."""
    for item, holder in _content_holders(log):
        content = holder.get("content")
        if type(content) is str:
            holder["content"] = [_text_block(content)]
            log.report("bare-string", item, "a message's content is a bare string", "wrap it in a text block")
        elif type(content) is list and not all(is_text(member(block, "type")) for block in content):
            holder["content"] = [_as_block(block) for block in content if block is not None]
            log.report("untyped-block", item, "a message has content that is no block", "wrap each in a text block")
        if item.kind == "system/message" and holder.get("content") is not content:
            drop_sections(holder)
        calls = [block for block in objects_in(content) if block.get("type") == "tool-call"]
        _arguments_as_text(log, item, calls)
    for item in log.of_kind("tool/call"):
        _arguments_as_text(log, item, [item.data])


def private_blocks(log: Log) -> None:
    """Replace the blocks of a plugin's own type by a line of text, if the user has named that type.

    From v3 on the others may stay, since the plugin may still be there to send them. The step to v3 refuses them.
    """
    seen = set()
    for item, holder in _content_holders(log):
        for block in objects_in(holder.get("content")) if item.kind in (*SENT_WHOLE, INBOX) else ():
            name = block["type"]
            is_named = is_ignored(name, log.options.ignore_types)
            if name in BLOCK_TYPES or (log.version >= 3 and not is_named):
                continue
            if name not in seen:
                action = "replace each by a line of text" if is_named else None
                problem = f"the block type {quote(name)} is unknown"
                log.faults.append(Fault(UNKNOWN_TYPE, item.fault_seq, problem, action, name))
                seen.add(name)
            _replace_block(block)
    for item in log.of_kind(CHUNKS, "assistant/message", "assistant/attempt") if seen else ():
        records = [row["data"] for row in item.rows] or objects_in(item.data.get("stream"))
        for chunk in objects_in([record.get("chunk") for record in records]):
            if is_text(chunk.get("blockType")) and chunk["blockType"] in seen:
                chunk["blockType"] = "text"
            elif is_text(name := member(chunk, "block", "type")) and name in seen:
                _replace_block(chunk["block"])


def missing_streams(log: Log) -> None:
    """From v2 on, give an empty stream to an answer that has none."""
    for item in log.of_kind("assistant/message", "assistant/attempt") if log.version >= 2 else ():
        if item.data.get("stream") is None:
            item.data["stream"] = []
            log.report("missing-stream", item, "an answer has no stream", "give it an empty one")


def message_ids(log: Log) -> None:
    """Give an id to each message that has none, and the role `user` to input that has no role."""
    twins = _twins(log)
    for item, index, message in _messages(log):
        is_flat = message is item.data and (item.kind != "user/message" or message.keys().isdisjoint(("id", "role")))
        if is_flat and log.version == 0:
            continue  # The first step names it.
        if not is_text(message.get("id")):
            replaced = item.hides[0].message.get("id") if item.kind == "tool/result" and item.hides else None
            known = replaced or member(twins.get(id(message)), "id")
            message["id"] = known if is_text(known) else log.new_id("message", item, index)
            log.report("missing-id", item, "a message has no id", f"give it the id {quote(message['id'])}")
        if "role" not in message and item.kind in (INBOX, "user/message"):
            message["role"] = "user"
            log.report("missing-id", item, "a user's message has no role", "give it the role 'user'")


def fixed_sources(log: Log) -> None:
    """Give each answer and result the only source kind that it may have, and each answer a model."""
    for item in log.of_kind("assistant/message", "tool/result"):
        message = item.data.get("message")
        if type(message) is not dict:
            continue  # The first step makes the source of a flat message.
        source = message["source"] if type(message.get("source")) is dict else {}
        if source.get("kind") != (kind := "model" if item.kind == "assistant/message" else "tool"):
            problem = f"a message's source kind is {quote(source.get('kind'))}, where only {kind!r} is legal"
            message["source"] = source | {"kind": kind}
            log.report("wrong-source", item, problem, "set it")
    for item in log.of_kind("assistant/message", "request/header"):
        holders = item.message.get("source"), item.data.get("provenance"), member(item.data, "header", "config")
        for holder in objects_in(list(holders)):
            if blank := [key for key in ("provider", "model") if holder.get(key) in ("", None)]:
                holder |= dict.fromkeys(blank, "unknown")
                log.report("blank-model", item, f"it names no {' and no '.join(blank)}", "write 'unknown'")


def sources(log: Log) -> None:
    """Rename the source kind that v4 retired, and carry old sources that the steps would refuse into v4."""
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
    """Give early replay states their `{response, blocks}` form, in the message and in its stream."""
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


def drop_sections(message: dict[str, Any]) -> None:
    """For a system message whose blocks have changed. Its sections name blocks by their positions."""
    if type(source := message.get("source")) is dict:
        message["source"] = {key: value for key, value in source.items() if key not in ("sections", "reset")}


def carry_source(item: Item, message: dict[str, Any], v4_source: dict[str, Any]) -> None:
    """Wrap a source so that the steps leave it alone. `drop_disguise` unwraps it."""
    message["source"] = {"kind": _DISGUISE, "source": v4_source}
    item.is_disguised = True


def drop_disguise(row: Row, turns: Turns) -> None:
    """Give a disguised row its real form, now that it is past the steps."""
    for message in messages_in(row):
        kind = member(message, "source", "kind")
        if kind == _DISGUISE:
            message["source"] = message["source"].get("source")
        elif kind == REWIND_SOURCE:
            # An empty user message would be sent to the model. An empty developer message is not.
            data = {"turn": turns.turn, "step": turns.step, "message": message | {"role": "developer"}}
            row |= {"type": "developer/message", "data": data}


def _is_read_by_a_step(item: Item, source: dict[str, Any]) -> bool:
    is_legacy_goal = item.kind == "user/message" and source["kind"] == "goal" and "change" in source
    return source["kind"] in ("model", "tool") or source.get("plugin") == "compact" or is_legacy_goal


def _twins(log: Log) -> dict[int, dict[str, Any]]:
    """Pair each queued input with the user message that it became. Each of the two is found by the other's `id()`."""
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


def _content_holders(log: Log) -> Iterator[tuple[Item, dict[str, Any]]]:
    """Each message and, before v4, the block that wraps a result's content."""
    for item, _, message in _messages(log):
        yield item, message
        yield from ((item, block) for block in objects_in(message.get("content")) if block["type"] == "tool-result")


def _text_block(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _as_block(value: Any) -> Any:
    if is_text(member(value, "type")):
        return value
    if type(member(value, "text")) is str:
        return value | {"type": "text"}
    return _text_block(value if type(value) is str else jsontext.dumps(value).decode())


def _arguments_as_text(log: Log, item: Item, calls: list[dict[str, Any]]) -> None:
    for call in calls:
        if type(call.get("arguments")) in (dict, list):
            call["arguments"] = jsontext.dumps(call["arguments"]).decode()
            log.report("call-mismatch", item, "a tool call's arguments are no string", "write them as JSON text")


def _replace_block(block: dict[str, Any]) -> None:
    line = f"[A block of type {block['type'].removeprefix('plugin:')} was left out here.]"
    text = f"{line}\n{block['text']}" if is_text(block.get("text")) else line
    block.clear()
    block |= _text_block(text)


def _messages(log: Log) -> Iterator[tuple[Item, int, dict[str, Any]]]:
    for item in log.items:
        if item.kind in MESSAGES:
            yield item, 0, item.message
        elif item.kind in _LISTS:
            for index, message in enumerate(objects_in(item.data.get(_LISTS[item.kind]))):
                yield item, index, message
