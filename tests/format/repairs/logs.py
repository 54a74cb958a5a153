"""Logs of any version, written with events that refer to each other directly, so that a test can move them about."""

import json

from turnlog.backends import Change
from turnlog.format.header import inspect_header


class Event:
    """Events inside `data`, `cites` and `replaces` become seqs when the log is written, and vanish if not in it."""

    def __init__(self, type, data, *, cites=None, replaces=None, **envelope):
        self.type, self.data, self.cites, self.replaces, self.envelope = type, data, cites, replaces, envelope

    @property
    def message(self):
        return self.data.get("message", self.data)

    @property
    def count(self):
        return len(self.data["dt"]) + 1 if self.type.endswith("-chunks") else 1


def text(words):
    return [{"type": "text", "text": words}]


class Log:
    def __init__(self, version, id="s", **header):
        self.version, self.id, self.header = version, id, header
        self.events, self.surface = [], []
        self.turn = self.step = 0
        self.cut = None  # The event that marks it.

    def add(self, type, data, **members):
        self.events.append(event := Event(type, data, **members))
        return event

    def of_type(self, *types):
        return [event for event in self.events if event.type in types]

    def insert(self, before, event):
        self.events.insert(self.events.index(before), event)
        return event

    @property
    def here(self):
        return {"turn": self.turn, "step": self.step}

    def plugin(self, name, v4_kind=None):
        return {"kind": v4_kind or f"plugin:{name}"} if self.version == 4 else {"kind": "plugin", "plugin": name}

    def start_turn(self):
        self.turn, self.step = self.turn + 1, 0
        return self.add("turn/start", {"turn": self.turn})

    def start_step(self):
        self.step += 1
        start = self.add("step/start", self.here)
        if self.version >= 3 and not self.of_type("system/message"):
            source = self.plugin("@deepseek-ai/dsh-system-prompt", "system-prompt")
            message = {"id": "head", "role": "system", "source": source, "content": []}
            self.add("system/message", self.here | {"message": message}, surfaceOp="append")
        return start

    def end_step(self):
        return self.add("step/end", self.here)

    def end_turn(self, reason="completed"):
        return self.add("turn/end", {"turn": self.turn, "reason": {"kind": reason}})

    def show(self, type, data, **members):
        self.surface.append(event := self.add(type, data, surfaceOp="append", **members))
        return event

    def input(self, words, source=None):
        return {"id": f"u-{words}", "role": "user", "content": text(words), "source": source or {"kind": "user"}}

    def user(self, words, source=None):
        return self.show("user/message", self.input(words, source))

    def queue(self, words):
        return self.add("agent/inbox/spliced", {"target": "next-turn", "start": 0, "inserted": [self.input(words)]})

    def claim(self):
        return self.add("agent/inbox/spliced", {"target": "next-turn", "start": 0, "removedCount": 1, "inserted": []})

    def request(self, **header):
        header = {"config": {"provider": "p", "model": "m"}, **header}
        return self.add("request/header", {"header": header, "reason": "initial"})

    def retry(self, number, retry_id):
        data = self.here | {"retryId": retry_id, "retry": number}
        policy = {"provider": "p", "mode": "always", "policyKey": "k", "delayMs": 1}
        self.add("llm/retry", data | policy | {"failure": {"message": "busy", "code": "BUSY"}})
        self.add("llm/retry-started", dict(data))

    def answer(self, words, *call_ids):
        """The stream's records are at `records`, as chunk events or inside the message."""
        calls = [
            {"type": "tool-call", "id": call_id, "name": "ls", "arguments": f'{{"é":"{words} {index}"}}'}
            for index, call_id in enumerate(call_ids)
        ]
        records = [("text-chunks", {"index": 0, "dt": [1] * (len(words) - 1), "texts": list(words)})]
        for index, call in enumerate(calls, 1):
            halves = [call["arguments"][:3], call["arguments"][3:]]
            records += [
                ("tool-call-chunks", {"index": index, "dt": [2], "id": call["id"], "name": "ls", "args": halves})
            ]
            records += [("chunk", {"chunk": {"type": "block-end", "index": index, "block": dict(call)}})]
        records += [("chunk", {"chunk": {"type": "finish", "reason": {"kind": "stop"}}})]
        source = {"kind": "model", "provider": "p", "model": "m"}
        message = {"id": f"a-{words}", "role": "assistant", "content": [*text(words), *calls], "source": source}
        if self.version < 2:
            kinds = {"chunk": "assistant/chunk"}
            chunks = [self.add(kinds.get(kind, kind), self.here | record) for kind, record in records]
            event = self.show("assistant/message", self.here | {"message": message}, cites=chunks)
            event.records = [chunk.data for chunk in chunks]
        else:
            stream = [{"type": kind, "time" if kind == "chunk" else "time0": 1, **record} for kind, record in records]
            event = self.show("assistant/message", self.here | {"message": message, "stream": stream})
            event.records = stream
        event.calls = calls
        return event

    def call(self, block):
        return self.add("tool/call", self.here | {"callId": block["id"], "name": "ls", "arguments": block["arguments"]})

    def result_message(self, message_id, call_id, words, **flags):
        message = {"id": message_id, "source": {"kind": "tool", "callId": call_id}}
        body = {"toolCallId": call_id, "content": text(words), **flags}
        if self.version == 4:
            return message | {"role": "tool"} | body
        return message | {"role": "user", "content": [{"type": "tool-result"} | body]}

    def body(self, result):
        """What holds a result's `toolCallId` and content."""
        return result.message if self.version == 4 else result.message["content"][0]

    def result(self, call, words):
        message = self.result_message(f"r-{words}", call.data["callId"], words)
        return self.show("tool/result", self.here | {"message": message}, cites=[call])

    def dispatch(self, root, sub_call_id):
        name = "tool/ptc-dispatch" if self.version >= 3 else "tool/code-dispatch"
        data = {"rootCallId": root, "parentCallId": root, "subCallId": sub_call_id, "name": "ls", "arguments": {}}
        return [self.add(f"{name}-start", data), self.add(name, data | {"isError": False, "content": []})]

    def replace(self, type, data, span):
        event = self.add(type, data, replaces=span, cites=list(span))
        start = self.surface.index(span[0])
        self.surface[start : start + len(span)] = [event]
        return event

    def shadow(self, span):
        return {"shadowedRange": Bounds(span), "shadowedSeqs": list(span), "shadowedTokenCount": 1}

    def prune(self, result, words):
        self.add("compaction/prune", self.shadow([result]))
        data = json.loads(json.dumps(result.data))
        replacement = self.replace("tool/result", data, [result])
        self.body(replacement)["content"] = text(words)
        return replacement

    def compact(self, span, words, turn=None):
        named = {"compactionId": f"c-{words}"}
        self.add("compaction/start", named | {"turn": turn})
        self.add("compaction/summary", named | self.shadow(span) | {"summary": [], "provider": "p", "model": "m"})
        self.replace("user/message", self.input(words, self.plugin("compact", "compact-checkpoint") | named), span)
        return self.add("compaction/end", named | {"turn": turn})

    def end_inherited_part(self):
        self.header["parentSession"] = "parent"
        self.cut = self.add("session/end-seed", {} if self.version < 2 else {"inherited": True})

    def exchange(self, question, answer):
        """A whole turn without tools."""
        self.start_turn(), self.start_step(), self.user(question), self.answer(answer), self.end_step()
        self.end_turn()
        return self

    def tool_turn(self, *call_ids):
        """A whole turn. Returns the answer, the calls and the results."""
        self.start_turn(), self.start_step(), self.user(f"q{self.turn}")
        answer = self.answer(f"a{self.turn}", *call_ids)
        calls = [self.call(block) for block in answer.calls]
        results = [self.result(call, f"r{self.turn}.{index}") for index, call in enumerate(calls)]
        self.end_step(), self.end_turn()
        return answer, calls, results

    def rows(self):
        """The header, then a row for each event."""
        seqs, seq = {}, 0
        for event in self.events:
            seqs[event], seq = seq, seq + event.count
        header = {"type": "session", "version": self.version, "id": self.id, "createdAt": 1, "delegationDepth": 0}
        if self.version >= 2:
            header["isSeeded"] = self.cut is not None
        elif self.cut:
            header["seedLength"] = seqs[self.cut]
        return [header | {"cwd": "/work"} | self.header, *(self._row(event, seqs) for event in self.events)]

    def _row(self, event, seqs):
        suffix = "0" if event.type.endswith("-chunks") else ""
        row = {"type": event.type, f"seq{suffix}": seqs[event], f"time{suffix}": 1000 + seqs[event]}
        row |= {"data": _resolved(event.data, seqs), **event.envelope}
        if event.cites is not None:
            cited = [each for each in event.cites if each in seqs]
            row["sourceEventSeqs"] = [seqs[each] + offset for each in cited for offset in range(each.count)]
        if event.replaces:
            ends = ("start", "end") if self.version < 3 else ("startSeq", "endSeq")
            bounds = _resolved(Bounds(event.replaces), seqs).values()
            row["surfaceOp"] = {"op": "replace", **dict(zip(ends, bounds, strict=True))}
        return row


class Bounds:
    def __init__(self, span):
        self.span = span


def _resolved(value, seqs):
    if isinstance(value, Bounds):
        span = _resolved(value.span, seqs)
        return {"start": span[0], "end": span[-1]}
    if isinstance(value, dict):
        return {key: _resolved(each, seqs) for key, each in value.items()}
    if isinstance(value, list):
        return [_resolved(each, seqs) for each in value if not isinstance(each, Event) or each in seqs]
    return seqs[value] if isinstance(value, Event) else value


def lines(rows):
    return [row if isinstance(row, bytes) else json.dumps(row, separators=(",", ":")).encode() + b"\n" for row in rows]


def put(store, log):
    """Store a log, or its rows, without any check. Returns its id."""
    header_line, *rest = lines(log.rows() if isinstance(log, Log) else log)
    header = inspect_header(header_line).require()
    with store._backend.claim(header.id, creating=header) as claim:
        staged = claim.stage(header_line, [b"".join(rest)] if rest else [])
        claim.commit(Change(expected=None, live=staged, fork=None, notes=b""))
    return header.id


def words(messages):
    """The text of each message."""
    return ["".join(block.get("text", "") for block in message["content"]) for message in messages]


def snapshot(folder):
    """Every file's bytes. SQLite's readers touch its shared memory and an empty write-ahead log."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("-shm"))
    return {path: path.read_bytes() for path in files if path.stat().st_size or not path.name.endswith("-wal")}
