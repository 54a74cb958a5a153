"""Writes synthetic v0 logs shaped like the harness's own: a small zstd frame for every few streamed tokens.

The output is deterministic. Any change to the order of random draws makes figures incomparable with earlier ones.
"""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

Row = dict[str, Any]


class Profile(NamedTuple):
    sessions: int
    turns: int
    step_deltas: int  # Mean streamed tokens in a step,
    frame_deltas: int  # in a frame,
    result_words: int  # and words in a tool result.


PROFILES = {
    "seed": Profile(1, 425, 500, 4, 1150),
    "long": Profile(1, 1010, 1480, 33, 300),
    "many": Profile(2000, 3, 120, 12, 200),
}
STEPS = 6
MODEL = {"provider": "deepseek-official", "model": "deepseek-v4-flash"}


class Conversation:
    """Yields the batches of rows of one session; each batch becomes one frame."""

    def __init__(self, rng: random.Random, words: list[str], profile: Profile) -> None:
        self.rng, self.words, self.profile = rng, words, profile
        self.weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
        self.seq, self.time = 0, 1_786_000_000_000

    def tokens(self, count: int) -> list[str]:
        return self.rng.choices(self.words, cum_weights=self.weights, k=count)

    def uid(self) -> str:
        return f"{self.rng.getrandbits(128):032x}"

    def event(self, kind: str, data: Row, **envelope: object) -> Row:
        self.seq += 1
        self.time += self.rng.randrange(9)
        return {"type": kind, "seq": self.seq - 1, "time": self.time, "data": data, **envelope}

    def packed(self, kind: str, data: Row, key: str, tokens: list[str]) -> Iterator[list[Row]]:
        while tokens:
            size = self.rng.randint(3, 2 * self.profile.frame_deltas - 3)
            size = size if len(tokens) >= size + 3 else len(tokens)
            part, tokens = tokens[:size], tokens[size:]
            gaps = self.rng.choices([0, 0, 0, 1, 21, 24, 27, 40], k=size - 1)
            yield [{"type": kind, "seq0": self.seq, "time0": self.time, "data": {**data, "dt": gaps, key: part}}]
            self.seq += size
            self.time += sum(gaps) + 20

    def step(self, at: Row, calls_tool: bool) -> Iterator[list[Row]]:
        def chunk(**body: object) -> Row:
            return self.event("assistant/chunk", {**at, "chunk": body})

        first, call = self.seq, f"call_{self.uid()[:24]}"
        count = self.rng.randint(self.profile.step_deltas // 2, self.profile.step_deltas * 3 // 2)
        thought, said = self.tokens(count * 2 // 3), self.tokens(count // 3)
        blocks: list[Row] = [{"type": "reasoning", "text": "".join(thought)}]
        yield [chunk(type="block-start", index=0, blockType="reasoning")]
        yield from self.packed("reasoning-chunks", {**at, "index": 0}, "texts", thought)
        yield [chunk(type="block-start", index=1, blockType="tool-call" if calls_tool else "text")]
        if calls_tool:
            said = ['{"command":"', *(word.replace("\n", ";") for word in said), '"}']
            blocks.append({"type": "tool-call", "id": call, "name": "bash", "arguments": "".join(said)})
            yield from self.packed("tool-call-chunks", {**at, "index": 1, "id": call, "name": "bash"}, "args", said)
        else:
            blocks.append({"type": "text", "text": "".join(said)})
            yield from self.packed("text-chunks", {**at, "index": 1}, "texts", said)
        usage = {"inputTokens": self.rng.randrange(90_000), "outputTokens": count}
        rows = [chunk(type="block-end", index=index, block=block) for index, block in enumerate(blocks)]
        rows.append(chunk(type="usage", usage=usage))
        rows.append(chunk(type="finish", reason={"kind": "tool-calls" if calls_tool else "stop"}))
        message = {"role": "assistant", "content": blocks, "source": {"kind": "model", **MODEL}, "id": self.uid()}
        sources = list(range(first, self.seq))
        data = {**at, "message": message, "usage": usage}
        rows.append(self.event("assistant/message", data, sourceEventSeqs=sources, surfaceOp="append"))
        if calls_tool:
            arguments = blocks[1]["arguments"]
            rows.append(self.event("tool/call", {**at, "callId": call, "name": "bash", "arguments": arguments}))
            yield rows
            output = self.tokens(self.rng.randint(1, 2 * self.profile.result_words))
            text = {"type": "text", "text": "".join(output)}
            block = {"type": "tool-result", "toolCallId": call, "content": [text], "isError": False}
            result = {"source": {"kind": "tool", "callId": call}, "content": [block], "role": "user", "id": self.uid()}
            data = {**at, "message": result}
            rows = [self.event("tool/result", data, sourceEventSeqs=[self.seq - 1], surfaceOp="append")]
        yield [*rows, self.event("step/end", at)]

    def turn(self, turn: int) -> Iterator[list[Row]]:
        yield [self.event("turn/start", {"turn": turn})]
        for step in range(1, STEPS + 1):
            at = {"turn": turn, "step": step}
            rows = [self.event("step/start", at)]
            if step == 1:
                content = [{"type": "text", "text": "".join(self.tokens(60))}]
                prompt = {"content": content, "source": {"kind": "user"}, "role": "user", "id": self.uid()}
                rows.append(self.event("user/message", prompt, surfaceOp="append"))
            if (turn, step) == (1, 1):
                header = {"config": MODEL, "system": "".join(self.tokens(1500))}
                rows.append(self.event("request/header", {"header": header, "reason": "initial"}))
            yield rows
            yield from self.step(at, calls_tool=step < STEPS)
        yield [self.event("turn/end", {"turn": turn, "reason": {"kind": "completed"}})]


def vocabulary(rng: random.Random) -> list[str]:
    latin = [" " + "".join(rng.choices("etaoinshrdlucmfwypvbgk", k=rng.randint(2, 8))) for _ in range(7000)]
    chinese = ["".join(chr(rng.randrange(0x4E00, 0x5A00)) for _ in range(rng.randint(1, 2))) for _ in range(1000)]
    words = latin + chinese + ["🙂"]
    rng.shuffle(words)
    return [".", ",", "\n", *words]


def generate(name: str, root: Path, scale: float) -> None:
    """Write a sessions folder. `scale` multiplies the sessions if the profile has several, and otherwise the turns."""
    profile, rng = PROFILES[name], random.Random(0)
    words = vocabulary(rng)
    if profile.sessions == 1:
        ids, turns = ["big"], max(1, round(profile.turns * scale))
    else:
        ids, turns = [f"s{number:05}" for number in range(max(1, round(profile.sessions * scale)))], profile.turns
    compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
    for number, session_id in enumerate(ids):
        project, talk = f"project{number % 20}", Conversation(rng, words, profile)
        header = {"type": "session", "version": 0, "id": session_id, "createdAt": talk.time + number}
        header |= {"cwd": f"/home/user/{project}", "delegationDepth": 0}
        path = root / f"--home-user-{project}--" / session_id / "session.jsonl.zstd"
        path.parent.mkdir(parents=True)
        with path.open("wb") as log:
            for rows in itertools.chain([[header]], *(talk.turn(turn) for turn in range(1, turns + 1))):
                lines = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows)
                log.write(compressor.compress("".join(lines).encode()))
