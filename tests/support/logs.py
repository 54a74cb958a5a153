"""Small logs of our own making, and ways to put them into a store and to look at what it holds."""

import json
import os
from pathlib import Path

from turnlog.backends import Change, inspect_header

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "sessions"
MODEL = {"kind": "model", "provider": "p", "model": "m"}


def text(words):
    return [{"type": "text", "text": words}]


def turn(number, *, version=4, says="hi"):
    """A turn with one tool call, as events without seq or time. It has 9 events, the first of v3 and v4 has 10."""
    at, call = {"turn": number, "step": 1}, {"name": "ls", "arguments": "{}"}
    user = {"id": f"u{number}", "role": "user", "source": {"kind": "user"}, "content": text(f"{says} {number}")}
    asked = [{"type": "tool-call", "id": "c", **call}]
    answer = {**at, "message": {"id": f"a{number}", "role": "assistant", "source": MODEL, "content": asked}}
    result = {"id": f"r{number}", "source": {"kind": "tool", "callId": "c"}}
    if version == 4:
        result |= {"role": "tool", "toolCallId": "c", "content": text("ok")}
    else:
        result |= {"role": "user", "content": [{"type": "tool-result", "toolCallId": "c", "content": text("ok")}]}
    prompt = (
        {"kind": "plugin", "plugin": "@deepseek-ai/dsh-system-prompt"} if version == 3 else {"kind": "system-prompt"}
    )
    head = {**at, "message": {"id": "s", "role": "system", "source": prompt, "content": []}}
    events = [
        ("turn/start", {"turn": number}),
        ("step/start", at),
        *([("system/message", head)] if number == 1 and version >= 3 else []),
        ("user/message", user),
        ("assistant/message", answer | ({"stream": []} if version >= 2 else {})),
        ("tool/call", {**at, "callId": "c", **call}),
        ("tool/result", {**at, "message": result}),
        ("step/end", at),
        ("plan/mode", {"active": False}),
        ("turn/end", {"turn": number, "reason": {"kind": "completed"}}),
    ]
    is_message = ("/message", "/result")
    return [{"type": t, "data": d} | ({"surfaceOp": "append"} if t.endswith(is_message) else {}) for t, d in events]


def turns(count, **how):
    return [event for number in range(1, count + 1) for event in turn(number, **how)]


def note(value):
    return {"type": "plugin:note", "data": value, "ignorable": True}


def rows(events, first_seq=0):
    numbered = ({"type": e["type"], "seq": seq, "time": 1000 + seq} | e for seq, e in enumerate(events, first_seq))
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in numbered).encode()


def header_line(session_id, version, **members):
    header = {
        "type": "session",
        "version": version,
        "id": session_id,
        "createdAt": 1,
        "cwd": "/work",
        "delegationDepth": 0,
    }
    return json.dumps(header | ({"isSeeded": False} if version >= 2 else {}) | members).encode() + b"\n"


def plant(store, session_id, version, events, **members):
    """Store a log as another program would have, unchecked. `events` may be bytes."""
    line = header_line(session_id, version, **members)
    body = events if isinstance(events, bytes) else rows(events)
    with store._backend.claim(session_id, creating=inspect_header(line).header) as claim:
        claim.commit(Change(expected=None, live=claim.stage(line, [body] if body else []), fork=None, notes=b""))


def plant_old(store, session_id="s", count=1, **members):
    plant(store, session_id, 0, turns(count, version=0), **members)


def plant_subagent(store, session_id, parent):
    descriptor = {"type": "subagent/descriptor", "data": {"version": 3, "mode": "one-shot", "provider": "spawn"}}
    plant(store, session_id, 0, [descriptor, *turn(1, version=0)], parentSession=parent, origin="subagent")


def grow(store, session_id, body):
    """Append as a harness of the log's own version would."""
    with store._backend.claim(session_id) as claim:
        claim.append(body, store._backend.stat(session_id).live.revision)


def grow_old(store, session_id, number, **how):
    grow(store, session_id, rows(turn(number, version=0, **how), 9 * (number - 1)))


def stored(store, session_id, backup=None):
    """A log's header line and rows."""
    with store._backend.read(session_id, backup=backup) as reader:
        return reader.header_line + b"".join(reader.blocks())


def all_stored(store, session_id):
    """The backups, oldest first, and then the live log."""
    return [stored(store, session_id, name) for name in (*(b.name for b in store.backups(session_id)), None)]


def snapshot(store):
    return {info.id: all_stored(store, info.id) for info in store.list()}


def saved_tails(store, session_id):
    return [store._backend.read_tail(session_id, name) for name in store._backend.stat(session_id).tails]


def types(events):
    return [event.type for event in events]


def statuses(report):
    return {outcome.id: outcome.status for outcome in report}


def files(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def ids(store):
    return [info.id for info in store.list()]


def write_to_backup(store, *, age=0):
    """As an old harness would."""
    path = Path(store.backups("s")[0].location)
    path.write_bytes(path.read_bytes() + rows(turn(2, version=0), 9))
    modified = store.stat("s").modified - age
    os.utime(path, (modified, modified))


def go_on(store, session_id="s"):
    """Resume a session and add a note, which also stores the resume marker."""
    with store.resume(session_id) as writer:
        writer.extend([note("more")])
