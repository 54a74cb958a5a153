"""What is timed of an agent's loop. As in `probes`, each runs alone in a fresh process. These count CPU time."""

import asyncio
import random
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import turnlog
from benchmarks import probes
from benchmarks.probes import Clock, Facts
from benchmarks.results import MeasurementError
from turnlog.providers import to_openai

TIMED_STEPS = 10  # A sample is the median of this many last steps.
RESULT_CHARACTERS = 20_000
IMAGE_SIDE = 550  # Noise of this size makes a file of 300 kB.


def requests_of_loop(clock: Clock, url: str, peer_path: str, steps: int, with_images: bool) -> Facts:
    """Run the README's loop without a model. Its last requests are timed by turns with those from the SDK's store."""
    from agents import SQLiteSession

    ours, theirs, items, fetched = [], [], [], []
    with (
        turnlog.open(url) as store,
        store.create("loop") as writer,
        writer.turn(system="Be brief.") as turn,
        closing(SQLiteSession("s", peer_path)) as peer,
        asyncio.Runner() as runner,
    ):
        stream = store.stream_attachment

        def counted(block: dict[str, dict[str, str]]) -> Iterator[bytes]:
            fetched.append(block["attachment"]["attachmentId"])
            return stream(block)

        async def ask_peer(request: list[Any]) -> None:
            await peer.add_items(request[len(items) :])
            items.clear()
            start = time.process_time()
            items.extend(await peer.get_items())
            theirs.append(time.process_time() - start)

        store.stream_attachment = counted  # type: ignore[method-assign,assignment]
        for step in _steps(writer, turn, steps, with_images):
            start = time.process_time()
            request = to_openai(turn.messages(), store.read_attachment, model="gpt-5")
            if step > steps - TIMED_STEPS:
                ours.append(time.process_time() - start)
                runner.run(ask_peer(request))
    if items != request:
        raise MeasurementError("the two stores gave different requests")
    clock.seconds = median(ours)
    return {"peer_microseconds": round(median(theirs) * 1e6), "images": len(set(fetched)), "fetches": len(fetched)}


def _steps(writer: turnlog.Writer, turn: turnlog.Turn, steps: int, with_images: bool) -> Iterator[int]:
    """Each step reads a piece of source code, which is that of Python's own library."""
    code = "".join(path.read_text(errors="replace") for path in sorted(Path(random.__file__).parent.glob("*.py")))
    chance = random.Random(0)
    turn.user("Fix the bug.")
    for step in range(1, steps + 1):
        call = {"id": f"call_{step}", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
        message = {"role": "assistant", "content": "I will read the next file. " * 10, "tool_calls": [call]}
        turn.assistant({"model": "gpt-5", "choices": [{"finish_reason": "tool_calls", "message": message}]})
        start = chance.randrange(len(code) - RESULT_CHARACTERS)
        images = [writer.attach(_png(chance))] if with_images and step % 10 == 2 else []
        turn.tool_result(f"call_{step}", [code[start : start + RESULT_CHARACTERS], *images])
        yield step


def _png(chance: random.Random) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", IMAGE_SIDE, IMAGE_SIDE, 8, 0, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + chance.randbytes(IMAGE_SIDE) for _ in range(IMAGE_SIDE)), 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


if __name__ == "__main__":
    probes.main(globals())
