"""The answers that models gave in one log, with the tokens that each cost."""

from collections import Counter
from typing import Any, NamedTuple

from turnlog.conversation.build import UNKNOWN
from turnlog.conversation.mappings import mapping_for
from turnlog.core.read import OpenLog
from turnlog.core.subagents import is_offshoot
from turnlog.format import jsontext
from turnlog.format.current import KNOWN_TYPES, encode
from turnlog.format.event import Event
from turnlog.format.rows import Row
from turnlog.format.shapes import is_count, is_text, member, objects_in

COUNTS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens", "reasoningTokens")


class GivenAnswer(NamedTuple):
    """One call of a model."""

    time: int
    provider: str
    model: str
    counts: tuple[int, ...] | None  # In the order of `COUNTS`, or None if the log has no usage for it.
    identity: object  # The same in every session that has this answer. Seqs would not be, after a repair.
    is_inherited: bool = False
    has_api_id: bool = False

    @property
    def may_be_copy(self) -> bool:
        """Whether another session may have it too. An SDK forks by copying, which only the API's ids show."""
        return self.is_inherited or self.has_api_id


def answers_of(log: OpenLog) -> list[GivenAnswer]:
    """Read the log through, with every check on. Summaries and failed attempts count if they have a usage."""
    found: dict[object, tuple[int, GivenAnswer]] = {}
    at_time: Counter[int] = Counter()
    names = UNKNOWN, UNKNOWN  # The provider and the model that were asked last.

    def add(row: Row, provider: str, model: str, usage: Any, api_id: str | None = None) -> None:
        time, counts = row["time"], _counts(usage)
        at_time[time] += api_id is None
        identity = (api_id, model, counts) if api_id else (time, at_time[time], counts)
        # An SDK may store one answer in several parts, of which the last has the final counts.
        found[api_id or identity] = (
            row["seq"],
            GivenAnswer(time, provider, model, counts, identity, False, bool(api_id)),
        )

    for row, line in log.restoration.rows(log.reader.blocks()):
        kind, data = row["type"], row["data"]
        if kind == "assistant/message":
            if row.get("surfaceOp") == "append":  # A replacement is an edit, and no further answer.
                names = _names(data["message"]["source"])
                add(row, *names, data.get("usage"))
        elif kind == "request/header":
            names = _names(member(data, "header", "config"))
        elif kind == "compaction/summary":
            if usage := member(data, "usage"):
                add(row, *_names(data), usage)
        elif kind == "assistant/attempt":
            stream = objects_in((jsontext.loads(line) if line else row)["data"]["stream"])  # The row's is left out.
            if usages := [usage for record in stream if (usage := member(record, "chunk", "usage"))]:
                add(row, *(_names(data) if "model" in data else names), usages[-1])
        elif kind not in KNOWN_TYPES and (mapping := mapping_for(kind)):
            for answer in mapping.answers(Event(kind, row["seq"], row["time"], line or encode(row))):
                add(row, UNKNOWN, *answer)

    # What `repair` sets apart is no fork, but begins with a copy of its original's events all the same.
    cut = log.restoration.validator.next_seq if is_offshoot(log.restoration.header.id) else log.restoration.seed_length
    return [answer._replace(is_inherited=True) if seq < cut else answer for seq, answer in found.values()]


def _counts(usage: Any) -> tuple[int, ...] | None:
    """The current format leaves the shape of a usage open, so one that is malformed counts as none."""
    if type(usage) is not dict or "inputTokens" not in usage or "outputTokens" not in usage:
        return None
    counts = tuple([usage.get(name, 0) for name in COUNTS])
    return counts if all(map(is_count, counts)) else None


def _names(source: Any) -> tuple[str, str]:
    provider, model = member(source, "provider"), member(source, "model")
    return provider if is_text(provider) else UNKNOWN, model if is_text(model) else UNKNOWN
