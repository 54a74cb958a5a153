"""The v3 codec: the rows of v2, with rules for the events that v3 changed."""

from typing import Any

from turnlog.format.codec import Codec
from turnlog.format.shapes import POSITIVE, TEXT, Shape, array, check_data, having, listed, member, one_of
from turnlog.format.surface_fields import SurfaceFields
from turnlog.format.v0.messages import BLOCK, PLUGIN_SOURCE
from turnlog.format.v0.payloads import SURFACE_TYPES
from turnlog.format.v2.payloads import PAYLOADS
from turnlog.format.v2.to_v3 import RENAMED_TYPES

VOCABULARY = frozenset(RENAMED_TYPES.get(kind, kind) for kind in PAYLOADS) | {
    "system/message",
    "deliverables/presented",
    "image/offload",
    "subagent/catalog",
    "workspace/changes",
}

_SURFACE_FIELDS = SurfaceFields(SURFACE_TYPES | {"system/message"}, "startSeq", "endSeq")


def _error_is_marked(data: dict[str, Any]) -> bool:
    content = member(data, "message", "content")
    block = content[0] if type(content) is list and len(content) == 1 else None
    return "error" not in data or (member(block, "type") == "tool-result" and member(block, "isError") is True)


_SYSTEM_MESSAGE = listed({"id": TEXT, "role": one_of("system"), "source": PLUGIN_SOURCE, "content": array(BLOCK)})
_REQUEST_WITHOUT_LEFTOVERS = having(
    {},
    (lambda header: "system" not in header, "has a system prompt, which belongs in a system/message"),
    (lambda header: header.get("tools") != [], "has an empty list of tools"),
    (lambda header: header.get("adapterDefaults") != {}, "has empty adapterDefaults"),
)
_PAYLOADS: dict[str, Shape] = {
    "system/message": listed({"turn": POSITIVE, "step": POSITIVE, "message": _SYSTEM_MESSAGE}),
    "request/header": having({"header": _REQUEST_WITHOUT_LEFTOVERS}),
    "tool/result": having({}, (_error_is_marked, "has an error, but its result is not one")),
    "session/end-seed": having({}),
}


class V3Codec(Codec):
    version = 3

    def check(self, value: Any) -> Any:
        row = super().check(value)
        if row["type"] in VOCABULARY:
            self.scope.seq = row["seq"]
            _SURFACE_FIELDS.check(row, self.scope)
            if row["type"] in _PAYLOADS:
                check_data(_PAYLOADS[row["type"]], row["data"], self.scope)
        return row
