"""v2 to v3: the system prompt moves out of the request header and becomes the first message."""

import hashlib
from collections.abc import Sequence

import msgspec

from turnlog.format import jsontext
from turnlog.format.header import Header
from turnlog.format.rows import (
    END_SEED,
    MESSAGE_TYPES,
    PAYLOAD_REFERENCES,
    ForeignRow,
    Row,
    is_inherited_marker,
    messages_in,
    translate_references,
)
from turnlog.format.shapes import Violation, require
from turnlog.format.step import Insertions, StepContext
from turnlog.format.surface_fields import SurfaceFields
from turnlog.format.v0.admission import AdmittingStep
from turnlog.format.v0.payloads import SURFACE_TYPES
from turnlog.format.v2.payloads import PAYLOADS

SYSTEM_PROMPT_PLUGIN = "@deepseek-ai/dsh-system-prompt"
RENAMED_TYPES = {"tool/code-dispatch-start": "tool/ptc-dispatch-start", "tool/code-dispatch": "tool/ptc-dispatch"}

_MINTED_PREFIX = "v2-to-v3-system-"
_SURFACE_FIELDS = SurfaceFields(SURFACE_TYPES, "start", "end")


class V2ToV3(AdmittingStep):
    name = "v2-to-v3"
    source = 2
    target = 3
    source_types = frozenset(PAYLOADS)
    payloads = PAYLOADS

    @classmethod
    def convert_header(cls, header: Header) -> Header:
        preset = "ptc" if header.agent_preset == "code" else header.agent_preset
        return msgspec.structs.replace(header, version=cls.target, agent_preset=preset)

    def __init__(self, header: Header, context: StepContext) -> None:
        super().__init__(header, context)
        self._insertions = Insertions(self.scope)
        self._open_step: dict[str, int] | None = None
        self._head: int | None = None
        self._prompt = ""
        self._old_cut = 0
        self._minted_ids: set[str] = set()
        self._lookalike_ids: set[str] = set()

    def convert(self, row: Row) -> Sequence[Row]:
        if type(row) is not ForeignRow:
            row = self._admit(row)
        if type(row) is ForeignRow:
            row["seq"] += self._insertions.count
            return (row,)
        kind, data, old_seq = row["type"], row["data"], row["seq"]
        if "surfaceOp" in row or "sourceEventSeqs" in row or kind in SURFACE_TYPES or kind in PAYLOAD_REFERENCES:
            _SURFACE_FIELDS.check(row, self.scope)
            self._translate(row)
        if kind in MESSAGE_TYPES:
            self._edit_messages(row)
        rows = [row]
        if kind == "request/header":
            rows[:0] = self._move_prompt(row)
        row["seq"] += self._insertions.count

        if kind == "step/start":
            self._open_step = {"turn": data["turn"], "step": data["step"]}
            if self._head is None:
                rows.append(self._system_message(row, before=old_seq + 1))
        elif kind in ("step/end", "turn/end"):
            self._open_step = None
        elif kind in SURFACE_TYPES:
            require(self._head is not None, "a message comes before the first step, so no system prompt can precede it")
        elif kind in RENAMED_TYPES:
            row["type"] = RENAMED_TYPES[kind]
        elif kind == "agent-preset/selected" and data["agentPreset"] == "code":
            data["agentPreset"] = "ptc"
        elif kind == END_SEED and is_inherited_marker(row):
            self._old_cut, self.cut = old_seq, row["seq"]
        return rows

    def finish(self) -> Sequence[Row]:
        self._deliveries.finish(self._old_cut)
        return ()

    def _translate(self, row: Row) -> None:
        new_seq = self._insertions.new_seq
        if len(cited := row.get("sourceEventSeqs", ())) > 1 and list not in map(type, cited):  # With pairs, it rises.
            require(len(set(cited)) == len(cited), "sourceEventSeqs cites an event twice")
        if cited or row["type"] in PAYLOAD_REFERENCES:
            translate_references(row, new_seq, PAYLOAD_REFERENCES, self._insertions.moved_with)
        if (old := row.get("surfaceOp", "append")) != "append":
            row["surfaceOp"] = {"op": "replace", "startSeq": new_seq(old["start"]), "endSeq": new_seq(old["end"])}

    def _edit_messages(self, row: Row) -> None:
        for message in messages_in(row):
            source = message["source"]
            if source["kind"] == "plugin" and source["plugin"] == "tools-code-mode":
                source["plugin"] = "tools-ptc"
            if message["id"].startswith(_MINTED_PREFIX):
                require(message["id"] not in self._minted_ids, "its message has the id minted for a system message")
                self._lookalike_ids.add(message["id"])

    def _move_prompt(self, row: Row) -> list[Row]:
        header = row["data"]["header"]
        prompt = header.pop("system", "")
        for key in ("tools", "adapterDefaults"):
            if key in header and not header[key]:
                del header[key]
        if prompt == self._prompt:
            return []
        self._prompt = prompt
        return [self._system_message(row, before=row["seq"])]

    def _system_message(self, anchor: Row, before: int) -> Row:
        if self._open_step is None or not all(self._open_step.values()):
            raise Violation("it sets the system prompt outside a step")
        name = jsontext.dumps(["session-format-v2-to-v3", self.header.id, self.scope.seq, anchor["type"]])
        message_id = _MINTED_PREFIX + hashlib.sha256(name).hexdigest()
        require(message_id not in self._lookalike_ids, "the id minted for its system message is taken")
        self._minted_ids.add(message_id)
        message = {
            "id": message_id,
            "role": "system",
            "source": {"kind": "plugin", "plugin": SYSTEM_PROMPT_PLUGIN},
            "content": [{"type": "text", "text": self._prompt}] if self._prompt else [],
        }
        head, self._head = self._head, self._insertions.insert_before(before)
        row = {"type": "system/message", "seq": self._head, "time": anchor["time"]}
        row |= {"data": {**self._open_step, "message": message}, "surfaceOp": "append"}
        if head is not None:
            row |= {"surfaceOp": {"op": "replace", "startSeq": head, "endSeq": head}, "sourceEventSeqs": [head]}
        return row
