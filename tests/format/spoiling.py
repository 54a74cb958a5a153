"""Input for the compiled module: logs with streamed tokens, and random changes to their bytes."""

import json
import re
from itertools import pairwise
from pathlib import Path

from tests.format.logs import Log, restore

GOLDEN = Path(__file__).with_name("golden")

TOKENS = [
    "a",
    "",
    " word",
    "longer than eight bytes",
    "é",
    "中文",
    "🙂",
    '"',
    "\\",
    "\n",
    "/",
    "\0",
    "\v",
    "\x1f",
    "\x7f",
]
TOKENS += [",", '","', "\u0800", "\u2028", "[{", '"]}}\n', "\ud7ff", "\ue000", "\U0010ffff"]

NUMBERS = [b"0", b"1", b"2", b"-1", b"-0", b"00", b"01", b"1.0", b"1.", b"1e2", b"1E+2", b"1e", b"1e999", b"-", b"1e16"]
NUMBERS += [b"%d" % (limit + by) for limit in (10**15, -(10**15), 2**53, -(2**53), 2**63, 2**64) for by in (-1, 0, 1)]
NUMBERS += [b"9" * 41, b"9" * 4100]
VALUES = [*NUMBERS, b"true", b"false", b"null", b"nul", b"NaN", b'""', b"[]", b"{}", b"[1,]", b'{"a":1,}', b"[1,2,3]"]
VALUES += [b"[" * depth + b"]" * depth for depth in range(194, 202)]
VALUES += [b'"tool-result"', rb'"tool-\u0072emoval"']
ESCAPES = [rb"\/", rb"\u0041", rb"\u000a", rb"\u000b", rb"\u000B", rb"\u001F", rb"\u007f", rb"\ud83d", rb"\ud83d\ude42"]
ESCAPES += [rb"\x", rb"\u12", rb"\u000", b"\\"]
NOT_UTF8 = [
    b"\x80",
    b"\xc0\xaf",
    b"\xc1\xbf",
    b"\xc3",
    b"\xe0\x9f\xbf",
    b"\xe4\xb8",
    b"\xed\xa0\x80",
    b"\xf0\x8f\xbf\xbf",
]
NOT_UTF8 += [b"\xf0\x9f\x99", b"\xf4\x90\x80\x80", b"\xf5\x80\x80\x80", b"\xff"]
PUNCTUATION = [bytes([byte]) for byte in b'"{}[],: \t\r\n\0\x1f']
MEMBERS = [b'"%s":' % name for name in b"type data stream dt texts args text id name sourceEventSeqs seq0".split()]
OTHER_TYPES = [b',"type":"user/message"', rb',"\u0074ype":"tool/result"', b',"type":"text-chunks"']


def line(value):
    """As the harness writes a row."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def as_stored(log):
    return b"".join(map(line, [log.header, *log.rows]))


def streamed(random):
    """A sound v0 or v1 log whose answers come in packed rows, with single chunks and lone surrogates among them."""
    log = Log.begun(random.randrange(2))
    for _ in range(random.randint(1, 3)):
        cited = [log.chunk("block-start", index=0, blockType="text")]
        for index in range(random.randint(1, 3)):
            call = {"kind": "tool-call-chunks", "id": "c é"}
            block = random.choice([{}, {"kind": "reasoning-chunks"}, call, call | {"name": "ls"}])
            for _ in range(random.randint(1, 5)):
                count = random.choice((1, 2, 3, 4, 30))  # A long array is read many bytes at a time.
                tokens = random.choices(TOKENS + ["\ud83d"] * (random.random() < 0.2), k=count)
                cited += log.packed(*tokens, index=index // 2, **block)
                row = log.rows[-1]
                row["data"]["dt"] = random.choices([0, 1, 40, -3, 10**6], k=len(tokens) - 1)
                if "id" in block and random.random() < 0.3:  # The other order in which the harness has written them.
                    row["data"] |= {key: row["data"].pop(key) for key in ("dt", "args")}
                if random.random() < 0.1:
                    cited.append(log.chunk(index=index // 2))
        cited.append(log.chunk("usage", usage={"ratio": 1e16}))  # The two encoders spell this differently.
        log.assistant(sourceEventSeqs=cited)
    return log


def upgraded(log):
    current = Log(4)
    current.rows = restore(as_stored(log))["events"]
    current.seq = len(current.rows)
    return current


def golden(version):
    log = Log(version)
    log.header, *log.rows = map(json.loads, (GOLDEN / f"v{version}.jsonl").read_bytes().splitlines())
    log.seq = len(log.rows)
    return log


def spoil(text, random):
    """Make one change to some rows. Most are aimed at a place where they leave the rest of the line JSON."""

    def place(pattern):
        found = [match.span() for match in re.finditer(pattern, text)]
        return random.choice(found) if found else (0, 0)

    start = end = random.randrange(len(text) + 1)
    match random.randrange(10):
        case 0:
            end, new = start + 1, bytes([random.randrange(256)])
        case 1:
            end, new = start + random.choice((1, 1, 2, 9, len(text))), b""
        case 2:
            end, new = start + random.randrange(2), random.choice(PUNCTUATION)
        case 3:
            (start, end), new = place(rb"(?<=[:,\[])\d+"), random.choice(VALUES)
        case 4:
            start, end = place(rb"(?<=[:,\[])\d{1,15}(?!\d)")
            new = b"%d" % (int(text[start:end] or 0) + random.choice((-1, 1)))
        case 5:
            (start, end), new = place(rb'(?<=[:,\[]")'), random.choice(random.choice((ESCAPES, NOT_UTF8)))
        case 6:
            (start, end), new = place(rb'(?<=[:,\[])"[^"\\]*"(?!:)'), random.choice(VALUES)
        case 7:
            (start, end), new = place(rb"(?<=\{)"), random.choice(MEMBERS) + random.choice(VALUES) + b","
        case 8:
            (start, end), new = place(rb"(?=\}\n)"), random.choice(OTHER_TYPES)
        case _:
            first, last = place(rb"[^\n]*\n")
            (start, end), new = place(rb"(?<=\n)"), random.choice((text[first:last], b"\n", b"debris\n"))
    return text[:start] + new + text[end:]


def in_blocks(rows, random):
    """The whole rows, cut into blocks at random."""
    ends = [match.end() for match in re.finditer(b"\n", rows)]
    cuts = sorted({0, *random.sample(ends, min(len(ends), random.randrange(4))), *ends[-1:]})
    return [rows[start:end] for start, end in pairwise(cuts)]
