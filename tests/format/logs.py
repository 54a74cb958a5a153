"""Made-up logs of any version, and the ways in which these tests store and read them."""

import json
from copy import deepcopy

import turnlog
from turnlog.backends.folder.layout import NO_PROJECT, Generation, escape_id, project_key
from turnlog.backends.testing.logs import create
from turnlog.format.header import inspect_header
from turnlog.format.restore import Restoration
from turnlog.format.v4.messages import visible_messages

VERSIONS = range(5)
REFUSALS = (turnlog.UnsupportedFormatError, turnlog.CorruptLogError)
GONE = object()  # As a value: the member is left out.
# What v4 gained after the release of the harness that the tests can run.
LATER_TYPES = {"team/mode", "workspace-root/change", "action-cards/decision", "agent/retry", "subagent-name/bound"}
ROUTE = {"provider": "p", "model": "m"}


def text(words="hello"):
    return {"type": "text", "text": words}


def image(**more):
    attachment = {"attachmentId": "i1", "mediaType": "image/png", "bytes": 9, "width": 2, "height": 3}
    return {"type": "image", "attachment": attachment | more}


def call(call_id="c1"):
    return {"type": "tool-call", "id": call_id, "name": "ls", "arguments": "{}"}


def present(members):
    return {key: value for key, value in members.items() if value is not GONE}


def line(value):
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


class Log:
    """Writes events as its version spells them, and checks nothing. Adding an event returns its seq."""

    def __init__(self, version=4, session_id="s", **header):
        self.version = version
        seeding = {"isSeeded": False} if version >= 2 else {}
        self.header = {"type": "session", "version": version, "id": session_id, "createdAt": 500}
        self.header |= seeding | {"delegationDepth": 0} | header
        self.rows = []
        self.seq = self.turn = self.step = 0

    @classmethod
    def begun(cls, version=4, session_id="s", **header):
        """A log inside its first step: seqs 0 and 1, and from v3 on the system message at 2."""
        log = cls(version, session_id, **header)
        log.start_turn()
        log.start_step()
        if version >= 3:
            log.system()
        return log

    def __bytes__(self):
        return b"".join(map(line, [self.header, *self.rows]))

    @property
    def here(self):
        return {"turn": self.turn, "step": self.step}

    def add(self, kind, data, **envelope):
        self.rows.append(
            deepcopy(present({"type": kind, "seq": self.seq, "time": 1000 + self.seq, "data": data} | envelope))
        )
        self.seq += 1
        return self.seq - 1

    def edit(self, path, value, row=-1):
        """Set or remove what a path such as `data.message.content.0` leads to, by default in the latest row."""
        *keys, last = (int(key) if key.isdigit() else key for key in path.split("."))
        holder = self.rows[row]
        for key in keys:
            holder = holder[key]
        if value is GONE:
            del holder[last]
        else:
            holder[last] = value

    def start_turn(self):
        self.turn, self.step = self.turn + 1, 0
        return self.add("turn/start", {"turn": self.turn})

    def end_turn(self, reason=None):
        return self.add("turn/end", {"turn": self.turn, "reason": reason or {"kind": "completed"}})

    def start_step(self):
        self.step += 1
        return self.add("step/start", self.here)

    def end_step(self):
        return self.add("step/end", self.here)

    def next_turn(self, reason=None):
        self.end_step()
        self.end_turn(reason)
        self.start_turn()
        self.start_step()

    def inherit(self):
        """Make all events so far inherited."""
        self.header |= {"parentSession": "parent"} | (
            {"isSeeded": True} if self.version >= 2 else {"seedLength": self.seq}
        )
        return self.add("session/end-seed", {"inherited": True} if self.version >= 2 else {})

    def replacing(self, *seqs):
        start, end = ("startSeq", "endSeq") if self.version >= 3 else ("start", "end")
        return {"surfaceOp": {"op": "replace", start: seqs[0], end: seqs[-1]}, "sourceEventSeqs": list(seqs)}

    def plugin(self, name, v4_kind=None, **more):
        return ({"kind": "plugin", "plugin": name} if self.version < 4 else {"kind": v4_kind or name}) | more

    def message(self, role="user", content=None, source=None):
        content = [text()] if content is None else content
        return {"id": f"m{self.seq}", "role": role, "content": content, "source": source or {"kind": "user"}}

    def say(self, kind, data, **envelope):
        return self.add(kind, data, **{"surfaceOp": "append"} | envelope)

    def user(self, content=None, source=None, **envelope):
        return self.say("user/message", self.message("user", content, source), **envelope)

    def system(self, content=None, **envelope):
        source = self.plugin("@deepseek-ai/dsh-system-prompt", "system-prompt")
        return self.say("system/message", self.here | {"message": self.message("system", content, source)}, **envelope)

    def developer(self, content=None, **more):
        return self.say("developer/message", self.here | {"message": self.message("developer", content)} | more)

    def assistant(self, content=None, stream=(), **envelope):
        data = self.here | {"message": self.message("assistant", content, {"kind": "model"} | ROUTE)}
        return self.say("assistant/message", data | ({"stream": list(stream)} if self.version >= 2 else {}), **envelope)

    def start_call(self, call_id="c1"):
        return self.add("tool/call", self.here | {"callId": call_id, "name": "ls", "arguments": "{}"})

    def result(self, call_id="c1", content=None, *, error=None, message_id=None, **envelope):
        outcome = {"toolCallId": call_id, "content": content or [text("a.txt")], "isError": bool(error)}
        message = {"id": message_id or f"result-{call_id}", "source": {"kind": "tool", "callId": call_id}}
        if self.version == 4:
            message |= {"role": "tool"} | outcome
        else:
            message |= {"role": "user", "content": [{"type": "tool-result"} | outcome]}
        return self.say(
            "tool/result", self.here | {"message": message} | ({"error": error} if error else {}), **envelope
        )

    def tool_round(self, call_id="c1", content=None):
        self.assistant([call(call_id)])
        return self.result(call_id, content, sourceEventSeqs=[self.start_call(call_id)])

    def request(self, reason="initial", **header):
        return self.add("request/header", {"header": {"config": ROUTE} | header, "reason": reason})

    def queue(self, *messages, target="next-turn"):
        return self.add(
            "agent/inbox/spliced", {"target": target, "start": 0, "inserted": list(messages or [self.message()])}
        )

    def retry(self, number=1, **more):
        data = {"retryId": "r1", "provider": "p", "mode": "always", "policyKey": "k", "retry": number, "delayMs": 1.5}
        return self.add(
            "llm/retry", present(self.here | data | {"failure": {"message": "busy", "code": "BUSY"}} | more)
        )

    def dispatch(self, *, settled=False, **more):
        kind = "tool/ptc-dispatch" if self.version >= 3 else "tool/code-dispatch"
        data = {"rootCallId": "c1", "parentCallId": "c1", "subCallId": "d1", "name": "ls", "arguments": {"all": True}}
        outcome = {"isError": False, "content": [text()]} if settled else {}
        return self.add(kind if settled else f"{kind}-start", data | outcome | more)

    def span(self, *seqs):
        return {
            "shadowedRange": {"start": seqs[0], "end": seqs[-1]},
            "shadowedSeqs": list(seqs),
            "shadowedTokenCount": 7,
        }

    def compaction(self, phase, **more):
        return self.add(f"compaction/{phase}", {"compactionId": "k1", "turn": self.turn} | more)

    def summary(self, *seqs, **more):
        return self.add(
            "compaction/summary", {"compactionId": "k1", "summary": [text("so far")]} | ROUTE | self.span(*seqs) | more
        )

    def delivery(self, **more):
        data = {"sessionId": self.header["id"], "throughSeq": 0, "sessionFormatVersion": self.version or GONE}
        return self.add("session-log-deepseek/delivery-accepted", present(data | more))

    def descriptor(self, **more):
        data = {"version": 3, "provider": "spawn", "mode": "continuable", "label": "helper"}
        return self.add("subagent/descriptor", present(data | more))

    def catalog(self, child_id="kid", **more):
        data = {"version": 0, "childId": child_id, "childCreatedAt": 500, "mode": "continuable", "label": "helper"}
        return self.add("subagent/catalog", present(data | more))

    def chunk(self, kind="text-delta", **members):
        members = ({"index": 0, "text": "x"} if kind == "text-delta" else {}) | members
        return self.add("assistant/chunk", self.here | {"chunk": {"type": kind} | members})

    def packed(self, *tokens, kind="text-chunks", index=0, **more):
        """Returns the seqs of its chunks."""
        data = self.here | {"index": index, "dt": [1] * (len(tokens) - 1)} | more
        data["args" if kind == "tool-call-chunks" else "texts"] = list(tokens)
        self.rows.append({"type": kind, "seq0": self.seq, "time0": 1000 + self.seq, "data": data})
        self.seq += len(tokens)
        return list(range(self.seq - len(tokens), self.seq))


def put(root, log, stored=None):
    """Store a log, or other bytes in its place, in a plain sessions folder. Returns the file."""
    cwd = log.header.get("cwd")
    folder = root / (project_key(cwd) if cwd else NO_PROJECT) / escape_id(log.header["id"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / Generation(log.version, False).name
    path.write_bytes(bytes(log) if stored is None else stored)
    return path


def restore(log, children=(), event_types=()):
    """A log or its bytes, read with no store: the members of the harness's answer, and `departures`."""
    stored = bytes(log)
    start, end = stored.find(b"\n") + 1, stored.rfind(b"\n") + 1
    restoration = Restoration(inspect_header(stored[:start]).require(), children, event_types)
    events = list(restoration.events([stored[start:end]]))
    return {
        "header": restoration.header.to_dict(),
        "inheritedEventCount": restoration.seed_length,
        "events": [event.to_dict() for event in events],
        "messages": list(visible_messages(events, restoration.validator.surface)),
        "departures": restoration.departures,
    }


def answer(session):
    """A session in the shape of the harness's answer."""
    return {
        "header": session.header.to_dict(),
        "inheritedEventCount": session.seed_length,
        "events": [event.to_dict() for event in session.events],
        "messages": session.messages(),
    }


def content_of(answer):
    """For comparing. As text, `true` is not `1`."""
    parts = [answer[part] for part in ("header", "inheritedEventCount", "events", "messages")]
    return json.dumps(parts, sort_keys=True, indent=1)


def keep(store, log):
    """Store a log in any backend, with no check of its rows."""
    create(store._backend, log.header["id"], b"".join(map(line, log.rows)), header=line(log.header))
