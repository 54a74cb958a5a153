"""Rules for the bookkeeping around a conversation: retries, compactions, titles, subagents, uploads and the inbox."""

from typing import Any

from turnlog.format import jsontext
from turnlog.format.delivery import DELIVERY
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.jsontext import quote
from turnlog.format.repairs.log import CUT, SET_ASIDE, Item, Log, message_of
from turnlog.format.repairs.messages import INBOX, carry_source
from turnlog.format.rows import END_SEED
from turnlog.format.shapes import is_count, is_text, member
from turnlog.format.v4.catalog import CATALOG


def retry_chains(log: Log) -> None:
    chains: dict[bytes, tuple[Any, int]] = {}
    taken: set[str] = set()
    renamed: dict[bytes, dict[str, Any]] = {}
    for item in log.of_kind("llm/retry", "llm/retry-started"):
        data = item.data
        stored = {key: data[key] for key in ("retryId", "retry") if key in data}
        identity = _key(data, "turn", "step", "retryId", "retry")
        if item.kind == "llm/retry-started":
            data |= renamed.get(identity, {})
            continue
        chain = _key(data, "turn", "step", "provider", "policyKey")
        retry_id, number = chains.get(chain, (data.get("retryId"), 0))
        if not number and is_text(retry_id):
            retry_id = log.minted_id("retry", item) if retry_id in taken else retry_id
            taken.add(retry_id)
        chains[chain] = retry_id, number + 1
        due = {"retry": number + 1} | ({"retryId": retry_id} if retry_id and "retryId" in data else {})
        data |= due
        renamed[identity] = due
        if any(stored.get(key) != value for key, value in due.items()):
            problem = "a retry does not continue the retries before it"
            log.report("retry-chain", item, problem, f"make it number {number + 1}, under their id")


def dispatch_ids(log: Log) -> None:
    """A dispatch is named after its call, so a provider that reuses call ids makes these repeat too."""
    latest: dict[str, str] = {}
    for item in log.of_kind("tool/ptc-dispatch-start", "tool/ptc-dispatch"):
        data = item.data
        stored, parent = data.get("subCallId"), data.get("parentCallId")
        if type(stored) is not str or type(parent) is not str:
            continue
        if parent != data.get("rootCallId"):
            data["parentCallId"] = latest.get(parent, parent)
        if item.kind == "tool/ptc-dispatch-start":
            latest[stored] = f"{stored}-{item.at}" if stored in latest else stored
            if latest[stored] != stored:
                problem = f"the dispatch id {quote(stored)} was used before"
                log.report("repeated-call-id", item, problem, f"call it {quote(latest[stored])}")
        data["subCallId"] = latest.get(stored, stored)


def unended_compactions(log: Log) -> None:
    ends: dict[Item, Item] = {}  # By the item that each is to precede.
    start = boundary = None
    has_summary = False
    for item in [*log.until_gap(), None]:
        if item is None or item.kind == "compaction/start":
            if start and (before := boundary or item):
                data = {
                    key: start.data[key] for key in ("compactionId", "turn", "sourceCommandId") if key in start.data
                }
                data |= {} if has_summary else {"error": "interrupted"}
                ends[before] = log.mint("compaction/end", data, before)
                log.report("unended-compaction", start, "a compaction never ends", "end it in its own turn")
            start, boundary, has_summary = item, None, False
        elif item.kind in ("compaction/end", END_SEED, CUT):
            start = None
        elif item.kind in ("turn/start", "turn/end"):
            boundary = boundary or item
        elif item.kind == "compaction/summary":
            has_summary = True
    log.items = [each for item in log.items for each in (ends.get(item), item) if each]


def stray_checkpoints(log: Log) -> None:
    """What the summary says and hides is plain. Only its claim to come from a compaction cannot stand."""
    is_open = False
    for item in log.until_gap():
        if item.kind in ("compaction/start", "compaction/end", END_SEED, CUT):
            is_open = item.kind == "compaction/start"
        elif item.kind == "user/message" and item.replaces and not is_open:
            message = message_of(item)
            source = message.get("source")
            kind = member(source, "kind")
            if kind == "compact-checkpoint" or (kind == "plugin" and member(source, "plugin") == "compact"):
                members = {key: value for key, value in message["source"].items() if key != "plugin"}
                carry_source(item, message, members | {"kind": "plugin:compact"})
                problem = "a summary replaces messages, but no compaction is open"
                log.report("stray-checkpoint", item, problem, "keep it as a plugin's message")


def titles(log: Log) -> None:
    human = set()
    for item in log.until_gap():
        if item.kind == "user/message" and member(message_of(item), "source", "kind") == "user":
            human.add(item.seq)
        elif item.kind in ("session/title", "session/title-llm-request"):
            cited = item.data.get("messageSeqs")
            if type(cited) is not list:
                continue
            kept = list(dict.fromkeys(seq for seq in cited if type(seq) is int and seq in human))
            if len(kept) < len(cited):
                action = "cite only the others" if kept else SET_ASIDE
                log.report("wrong-citation", item, "a title cites what is no human's message", action)
                if kept:
                    item.data["messageSeqs"] = kept
                else:
                    log.set_aside(item)


def catalog(log: Log) -> None:
    """A subagent's own log is the better witness, and the last step lists anew each one that has no entry."""
    children = {child.id: child for child in log.options.children}
    listed: dict[str, Item] = {}
    for item in log.own_items():
        if item.kind != CATALOG or type(child_id := item.data.get("childId")) is not str:
            continue
        entry, child = item.data, children.get(child_id)
        is_described = child is not None and child.mode is not None and entry.get("mode") != "unknown"
        if child and (
            entry.get("childCreatedAt") != child.created_at
            or (is_described and (entry.get("mode"), entry.get("label")) != (child.mode, child.label))
        ):
            problem = f"the entry for the subagent {quote(child_id)} contradicts that session"
            log.report("stale-catalog", item, problem, "list the subagent as its own log describes it")
            log.set_aside(item)
        elif listed.setdefault(child_id, item) is not item:
            problem = f"the subagent {quote(child_id)} is listed twice"
            if child or jsontext.equal(entry, listed[child_id].data):
                log.report("stale-catalog", item, problem, SET_ASIDE)
            else:
                log.decline("stale-catalog", item, f"{problem}, in different ways")
            log.set_aside(item)


def deliveries(log: Log) -> None:
    """What another session has uploaded says nothing about this one."""
    own_id = None if log.options.is_offshoot and log.version == CURRENT_VERSION else log.header.id
    for item in log.items if log.header.parent_session is None else log.own_items():
        is_current = item.kind == DELIVERY and item.data.get("sessionFormatVersion", 0) == log.version
        if is_current and item.data.get("sessionId") != own_id:
            log.report("foreign-delivery", item, "a delivery marker names another session", SET_ASIDE)
            log.set_aside(item)
        elif is_current and is_count(through := item.data.get("throughSeq")) and through >= item.seq > 0:
            # The renumbering sees to it.
            log.report("wrong-citation", item, "a delivery marker names no earlier event", "name the one before it")


def inbox(log: Log) -> None:
    """The harness opens a log whose queues do not add up, but will not resume it."""
    queues: dict[str, list[str]] = {"next-turn": [], "next-step": []}
    queued: set[str] = set()
    for item in log.until_gap():
        if item.row["type"] != INBOX:
            continue
        data: Any = item.data if item.kind == INBOX else {"inserted": []}
        start, count, inserted = data.get("start"), data.get("removedCount", 0), data.get("inserted")
        if type(inserted) is not list or not all(type(message) is dict for message in inserted):
            return
        if data.get("target") not in tuple(queues) or not is_count(start) or not is_count(count):
            log.report("inbox", item, "a change to the inbox names no place in a queue", SET_ASIDE)
            log.set_aside(item)
            continue
        queue = queues[data["target"]]
        if start + count > len(queue):
            start = data["start"] = min(start, len(queue))
            count = min(count, len(queue) - start)
            data |= {"removedCount": count} if "removedCount" in data else {}
            log.report("inbox", item, "a change to the inbox reaches past the queue's end", "stop it at the end")
        queued.difference_update(queue[start : start + count])
        for index, message in enumerate(inserted):
            if message["id"] in queued:
                message["id"] = log.minted_id("input", item, index)
                log.report("inbox", item, "a message is queued under an id that is in use", "give it one of its own")
            queued.add(message["id"])
        queue[start : start + count] = [message["id"] for message in inserted]


def fork_boundary(log: Log) -> None:
    cut = next((item for item in log.items if item.is_cut), None)
    if cut and not log.header.is_seeded:
        log.decline("fork-boundary", cut, "it marks an inherited part, but the header says that there is none")


def _key(data: dict[str, Any], *keys: str) -> bytes:
    return jsontext.dumps([data.get(key) for key in keys])
