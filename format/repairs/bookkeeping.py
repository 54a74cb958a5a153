"""Rules for the bookkeeping around a conversation: retries, compactions, titles, subagents, uploads and the inbox."""

from typing import Any

from turnlog.format import jsontext
from turnlog.format.delivery import DELIVERY
from turnlog.format.header import CURRENT_VERSION
from turnlog.format.jsontext import quote
from turnlog.format.repairs.log import CUT, Item, Log, make_ignorable
from turnlog.format.repairs.messages import INBOX, carry_source
from turnlog.format.repairs.sendable import has_bad_tools
from turnlog.format.repairs.streams import first_text
from turnlog.format.rows import END_SEED
from turnlog.format.shapes import is_count, is_text, member
from turnlog.format.v4.catalog import CATALOG


def retry_chains(log: Log) -> None:
    """Number the retries of one request in order, under one id."""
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
            retry_id = log.new_id("retry", item) if retry_id in taken else retry_id
            taken.add(retry_id)
        chains[chain] = retry_id, number + 1
        due = {"retry": number + 1} | ({"retryId": retry_id} if retry_id and "retryId" in data else {})
        data |= due
        renamed[identity] = due
        if any(stored.get(key) != value for key, value in due.items()):
            problem = "a retry does not continue the retries before it"
            log.report("retry-chain", item, problem, f"make it number {number + 1}, under their id")


def dispatch_ids(log: Log) -> None:
    """Make dispatch ids unique. They are made from call ids, so a provider that reuses those makes these repeat."""
    latest: dict[str, str] = {}
    for item in log.of_kind("tool/ptc-dispatch-start", "tool/ptc-dispatch"):
        data = item.data
        stored, parent = data.get("subCallId"), data.get("parentCallId")
        if type(stored) is not str or type(parent) is not str:
            continue
        if parent != data.get("rootCallId"):
            data["parentCallId"] = latest.get(parent, parent)
        if item.kind == "tool/ptc-dispatch-start":
            latest[stored] = f"{stored}-{item.fault_seq}" if stored in latest else stored
            if latest[stored] != stored:
                problem = f"the dispatch id {quote(stored)} was used before"
                log.report("repeated-call-id", item, problem, f"call it {quote(latest[stored])}")
        data["subCallId"] = latest.get(stored, stored)


def compactions(log: Log) -> None:
    """Give each compaction its end, and its rows the members for which only one value is legal."""
    ends: dict[Item, Item] = {}  # By the item that each is to precede.
    rows: list[Item] = []  # Of the open compaction.
    turn = opened_in = None
    boundary = None  # The first start or end of a turn within the open compaction.
    for item in [*log.until_gap(), None]:
        kind = item.kind if item else None
        if item and rows and (kind in ("compaction/summary", "compaction/end") or _is_checkpoint(item)):
            rows.append(item)
        if rows and kind in (None, "compaction/start", "compaction/end", END_SEED, CUT):
            if kind in (None, "compaction/start") and (before := boundary or item):
                rows.append(ends.setdefault(before, log.new_item("compaction/end", {}, before)))
                log.report("unended-compaction", rows[0], "a compaction never ends", "end it in its own turn")
            _complete_compaction(log, rows, opened_in)
            rows = []
        if item and kind == "compaction/start":
            rows, opened_in, boundary = [item], turn, None
        elif item and kind in ("turn/start", "turn/end"):
            turn, boundary = item.step[0] if kind == "turn/start" else None, boundary or item
    log.items = [each for item in log.items for each in (ends.get(item), item) if each]


def _complete_compaction(log: Log, rows: list[Item], turn: int | None) -> None:
    holders = [item.message["source"] if item.kind == "user/message" else item.data for item in rows]
    shared = {key: value for key in ("compactionId", "sourceCommandId") if (value := first_text(holders, key))}
    if "compactionId" not in shared and log.version > 0:  # In v0, the first step makes one.
        shared["compactionId"] = log.new_id("compaction", rows[0])
    has_summary = any(item.kind == "compaction/summary" for item in rows)
    for item, holder in zip(rows, holders, strict=True):
        due: dict[str, Any] = {key: value for key, value in shared.items() if not is_text(holder.get(key))}
        if item.kind in ("compaction/start", "compaction/end") and not jsontext.equal(holder.get("turn", ""), turn):
            due["turn"] = turn
        if item.kind == "compaction/end" and not has_summary and "error" not in holder:
            due["error"] = "interrupted"
        may_lack_id = log.version == 0 and item is not rows[0] and "compactionId" not in holder
        wrong = [key for key in due if not (key == "compactionId" and may_lack_id)]
        holder |= due
        if wrong and not item.is_added:
            problem = f"a compaction's row lacks the right {' and '.join(wrong)}"
            log.report("compaction-member", item, problem, "fill in the only legal value")


def _is_checkpoint(item: Item) -> bool:
    """Whether it is the message by which a compaction puts its summary in place."""
    source = item.message.get("source") if item.kind == "user/message" and item.replaces else None
    kind = member(source, "kind")
    return bool(kind == "compact-checkpoint" or (kind == "plugin" and member(source, "plugin") == "compact"))


def stray_checkpoints(log: Log) -> None:
    """Keep a summary that has no compaction around it as a plugin's message. It hides the same messages."""
    is_open = False
    for item in log.until_gap():
        if item.kind in ("compaction/start", "compaction/end", END_SEED, CUT):
            is_open = item.kind == "compaction/start"
        elif not is_open and _is_checkpoint(item):
            members = {key: value for key, value in item.message["source"].items() if key != "plugin"}
            carry_source(item, item.message, members | {"kind": "plugin:compact"})
            problem = "a summary replaces messages, but no compaction is open"
            log.report("stray-checkpoint", item, problem, "keep it as a plugin's message")


def titles(log: Log) -> None:
    """Make a title cite only a human's messages, or none if the user set it. Otherwise it is set aside later."""
    human = set()
    for item in log.until_gap():
        if item.kind == "user/message" and member(item.message, "source", "kind") == "user":
            human.add(item.seq)
        elif item.kind in ("session/title", "session/title-llm-request"):
            cited = item.data.get("messageSeqs")
            is_set_by_user = member(item.data, "source", "kind") == "user"
            seqs = cited if type(cited) is list and not is_set_by_user else []
            kept = list(dict.fromkeys(seq for seq in seqs if type(seq) is int and seq in human))
            if (kept or is_set_by_user) and not jsontext.equal(kept, cited):
                item.data["messageSeqs"] = kept
                log.report("wrong-citation", item, "a title cites what it may not", "leave those citations out")


def catalog(log: Log) -> None:
    """Set aside entries that contradict the subagent's own log. The step to v4 then lists that subagent anew."""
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
            log.set_aside("stale-catalog", item, problem, "list the subagent as its own log describes it")
        elif listed.setdefault(child_id, item) is not item:
            problem = f"the subagent {quote(child_id)} is listed twice"
            if not child and not jsontext.equal(entry, listed[child_id].data):
                log.decline("stale-catalog", item, f"{problem}, in different ways")
                make_ignorable(item.row, log.version)
            else:
                log.set_aside("stale-catalog", item, problem)


def deliveries(log: Log) -> None:
    """Set aside upload markers that were copied from another session."""
    own_id = None if log.options.is_offshoot and log.version == CURRENT_VERSION else log.header.id
    may_inherit = log.version == CURRENT_VERSION or log.header.parent_session is not None
    for item in log.own_items() if may_inherit else log.items:
        is_current = item.kind == DELIVERY and item.data.get("sessionFormatVersion", 0) == log.version
        if is_current and item.data.get("sessionId") != own_id:
            log.set_aside("foreign-delivery", item, "a delivery marker names another session")
        elif is_current and is_count(through := item.data.get("throughSeq")) and through >= item.seq > 0:
            # The renumbering sees to it.
            log.report("wrong-citation", item, "a delivery marker names no earlier event", "name the one before it")


def inbox(log: Log) -> None:
    """Make the changes to the input queues add up. Otherwise the harness opens the log but will not resume it."""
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
            log.set_aside("inbox", item, "a change to the inbox names no place in a queue")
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
                message["id"] = log.new_id("input", item, index)
                log.report("inbox", item, "a message is queued under an id that is in use", "give it one of its own")
            queued.add(message["id"])
        queue[start : start + count] = [message["id"] for message in inserted]


def request_tools(log: Log) -> None:
    """Set aside a request header whose tools are no list. From v3 on no message depends on it."""
    for item in log.of_kind("request/header") if log.version >= 3 else ():
        if has_bad_tools(item.data):
            log.set_aside("stale-bookkeeping", item, "the tools of a request are no list of tools")


def fork_boundary(log: Log) -> None:
    """Decline a log that marks an inherited part which its header denies."""
    cut = next((item for item in log.items if item.is_cut), None)
    if cut and not log.header.is_seeded:
        log.decline("fork-boundary", cut, "it marks an inherited part, but the header says that there is none")


def _key(data: dict[str, Any], *keys: str) -> bytes:
    return jsontext.dumps([data.get(key) for key in keys])
