"""One attempt at an answer: its chunks, gathered into the `stream` that its message will carry."""

from typing import Any

from turnlog.format import jsontext
from turnlog.format.limits import MAX_SAFE_INTEGER
from turnlog.format.rows import Row, Run
from turnlog.format.shapes import ANY, COUNT, STRING, Scope, check_data, having, tagged

_NOT_DELTAS = ("block-start", "block-end", "usage", "finish")  # These may hold anything.
_TEXT_DELTA = having({"index": COUNT, "text": STRING})
_CHUNK_EVENT = having(
    {
        "chunk": tagged(
            "type",
            dict.fromkeys(_NOT_DELTAS, ANY)
            | {"text-delta": _TEXT_DELTA, "reasoning-delta": _TEXT_DELTA}
            | {"tool-call-delta": having({"index": COUNT, "id": STRING, "argumentsDelta": STRING, "name?": STRING})},
        )
    }
)
_TEXT_RUNS = {"text-delta": "text-chunks", "reasoning-delta": "reasoning-chunks"}
_RUN_IDENTITY = ("type", "index", "id", "name")


def chunk_as_run(row: Row, scope: Scope) -> Run:
    """An `assistant/chunk` event in the form that packed rows have."""
    data, time = row["data"], row["time"]
    chunk = data.get("chunk")
    if type(chunk) is not dict or chunk.get("type") not in _NOT_DELTAS:
        check_data(_CHUNK_EVENT, data, scope)
    kind = chunk["type"]
    if kind in _TEXT_RUNS:
        record = {"type": _TEXT_RUNS[kind], "time0": time, "index": chunk["index"], "dt": [], "texts": [chunk["text"]]}
    elif kind == "tool-call-delta" and chunk["id"] and chunk.get("name") != "":
        record = {"type": "tool-call-chunks", "time0": time, "index": chunk["index"], "dt": []}
        record |= {key: chunk[key] for key in ("id", "name") if key in chunk} | {"args": [chunk["argumentsDelta"]]}
    else:
        record = {"type": "chunk", "time": time, "chunk": chunk}
    return Run(row["seq"], 1, data.get("turn"), data.get("step"), time, record)


class Attempt:
    def __init__(self, turn: Any, step: Any) -> None:
        self.turn, self.step = turn, step
        self.stream: list[dict[str, Any]] = []
        self.spans: list[list[int]] = []  # The old seqs of its chunks, as inclusive pairs.
        self.last_time = 0
        self.finished = False
        self.held: list[Row] = []  # The other events met since its latest chunk.

    def is_in(self, turn: Any, step: Any) -> bool:
        same_types = type(turn) is type(self.turn) and type(step) is type(self.step)  # In Python, True == 1.
        return same_types and bool(turn == self.turn and step == self.step)

    def add(self, run: Run) -> None:
        record = run.record
        if record["type"] == "chunk":
            self.finished = record["chunk"]["type"] == "finish"
            self.stream.append(record)
        elif self._continues(record):
            previous, tokens = self.stream[-1], "args" if "args" in record else "texts"
            _list_in(previous, "dt").extend([record["time0"] - self.last_time, *_list_in(record, "dt")])
            _list_in(previous, tokens).extend(_list_in(record, tokens))
        else:
            self.stream.append(record)
        self.last_time = run.last_time
        first, spans = run.seq, self.spans
        if spans and spans[-1][1] + 1 == first:
            spans[-1][1] += run.count
        else:
            spans.append([first, first + run.count - 1])

    def _continues(self, record: dict[str, Any]) -> bool:
        if not self.stream or self.stream[-1]["type"] != record["type"]:
            return False
        same_block = list(map(self.stream[-1].get, _RUN_IDENTITY)) == list(map(record.get, _RUN_IDENTITY))
        return same_block and abs(record["time0"] - self.last_time) <= MAX_SAFE_INTEGER


def _list_in(record: dict[str, Any], key: str) -> Any:
    """A record's gaps or tokens as a list that can be extended. The compiled module leaves them as JSON text."""
    if type(record[key]) is not list:
        record[key] = jsontext.loads(bytes(record[key]))
    return record[key]
