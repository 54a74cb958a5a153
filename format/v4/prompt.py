"""The system prompt that is in force, where later system messages have changed the first one."""

from collections.abc import Iterable
from typing import Any

from turnlog.format.shapes import BOOLEAN, COUNT, STRING, Scope, array, having, number, tagged

_SECTION = tagged(
    "state",
    {
        "active": having({"name": STRING, "order": number(lambda order: True, "a number"), "contentIndex": COUNT}),
        "retired": having({"name": STRING}),
    },
)
# Reading does not check this, because the model is sent every system message whatever its sections say.
_MESSAGE = having(
    {"source": having({"sections?": array(_SECTION), "reset?": BOOLEAN})},
    (
        lambda it: all(
            each["state"] == "retired" or each["contentIndex"] < len(it["content"])
            for each in it["source"].get("sections", ())
        ),
        "has a section without its text",
    ),
)


def prompt_in_force(messages: Iterable[dict[str, Any]]) -> tuple[list[Any], dict[str, Any]]:
    """The content and source of one system message that says what these say, which come in the order of the log.

    A message without sections is a whole prompt. Raises `Violation` for sections that this build cannot follow.
    """
    whole: list[Any] = []
    sections: dict[str, tuple[dict[str, Any], Any]] = {}  # By name, each active section and its block.
    source: dict[str, Any] = {}
    for message in messages:
        _MESSAGE(message, Scope())
        source = message["source"]
        if "sections" not in source:
            whole, sections = message["content"], {}
        elif source.get("reset"):
            whole, sections = [], {}
        for section in source.get("sections", ()):
            sections.pop(section["name"], None)
            if section["state"] == "active":
                sections[section["name"]] = section, message["content"][section["contentIndex"]]

    in_order = sorted(sections.values(), key=lambda each: (each[0]["order"], each[0]["name"]))
    blocks, source = [block for _, block in in_order], _without(source, "sections", "reset")
    if whole or not in_order:
        return whole + blocks, source
    listed = [_without(section, "noticeIndex") | {"contentIndex": index} for index, (section, _) in enumerate(in_order)]
    return blocks, source | {"sections": listed, "reset": True}


def _without(members: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in members.items() if key not in keys}
