"""Positions and the last row, for the ways in which other programs frame and tear a log."""

import random
from itertools import pairwise

import pytest

from turnlog.backends.registry import open_backend
from turnlog.backends.testing.logs import header_line, rows
from turnlog.backends.zstd.frames import compress
from turnlog.format.limits import MIB

HEADER = header_line("s")


def planted(root, stored):
    is_plain = not stored.startswith(compress(b"")[:4])
    (root / "_no-cwd/s").mkdir(parents=True)
    (root / "_no-cwd/s" / f"session.v4.jsonl{'' if is_plain else '.zstd'}").write_bytes(stored)
    return open_backend(str(root))


def noisy_rows(count, size):
    noise = random.Random(1)
    return [rows(seq, seq + 1, noise.randbytes(size // 8).hex() * 4) for seq in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("rows_in_a_frame", [None, 1, 500])
@pytest.mark.parametrize("torn", [False, True])
def test_positions_are_close_together_and_exact(root, rows_in_a_frame, torn):
    lines = noisy_rows(3000, 2000)
    if rows_in_a_frame:
        batches = (b"".join(lines[n : n + rows_in_a_frame]) for n in range(0, len(lines), rows_in_a_frame))
        stored = b"".join(map(compress, [HEADER, *batches])) + torn * compress(rows(3000, 3001))[:20]
    else:
        stored = HEADER + b"".join(lines) + torn * b'{"type'
    backend, text, marks, given = planted(root, stored), b"".join(lines), [(None, 0)], 0
    with backend.read("s") as reader:
        for block in reader.blocks():
            given += len(block)
            if reader.position:
                marks.append((reader.position, given))
    assert marks[-1][1] == len(text)
    assert all(end - start < 1.5 * MIB for (_, start), (_, end) in pairwise(marks))
    for n in range(0, len(marks) - 1, max(1, len(marks) // 8)):
        (after, start), (until, end) = marks[n : n + 2]
        with backend.checkpoints.read_range("s", after, until) as reader:
            assert b"".join(reader.blocks()) == text[start:end]


def test_there_is_no_position_inside_a_frame_or_a_row(root):
    first, second = rows(0, 2), rows(2, 4)
    stored = b"".join(map(compress, [HEADER, first + second[:9], second[9:]])) + compress(rows(4, 6))[:-2]
    backend, given = planted(root, stored), b""
    with backend.read("s") as reader:
        positions = [(reader.position, given := given + block) for block in reader.blocks()]
    assert [before for position, before in positions if position] == [rows(0, 4)]
    with backend.read("s", after=next(position for position, _ in positions if position)) as reader:
        assert b"".join(reader.blocks()) == rows(4, 6)


LONG_ROW = noisy_rows(1, 600_000)[0]
NESTED = b'{"type":"x","data":{"a":1}}\n'
ENDS = {
    "plain": (HEADER + rows(0, 500), rows(499, 500)),
    "plain-long": (HEADER + LONG_ROW, LONG_ROW),
    "plain-crlf": (HEADER + b'{"a":1}\r\n', b'{"a":1}\r\n'),
    "plain-header": (HEADER, b""),
    "plain-header-after-blank-lines": (b"\xef\xbb\xbf\r\n" + HEADER, b""),
    "plain-torn": (HEADER + rows(0, 2)[:-5], None),
    "plain-blank": (HEADER + rows(0, 2) + b"\n", None),
    "zstd": (compress(HEADER) + compress(rows(0, 1)) + compress(rows(1, 3)), rows(2, 3)),
    "zstd-long": (compress(HEADER) + compress(LONG_ROW), LONG_ROW),
    "zstd-header": (compress(HEADER), b""),
    "zstd-one-frame": (compress(HEADER + rows(0, 2)), rows(1, 2)),
    "zstd-torn": (compress(HEADER) + compress(rows(0, 1)) + compress(rows(1, 3))[:-1], None),
    "zstd-torn-in-its-magic": (compress(HEADER) + compress(rows(0, 1)) + compress(b"")[:3], None),
    "zstd-padded": (compress(HEADER) + compress(rows(0, 1)) + bytes(600), None),
    "zstd-bad-checksum": (compress(HEADER) + compress(rows(0, 1))[:-4] + b"1234", None),
    "zstd-split-row": (compress(HEADER) + compress(NESTED[:19]) + compress(NESTED[19:]), None),
    "foreign-version": (header_line("s", 99) + rows(0, 1), None),
}


@pytest.mark.parametrize("case", ENDS)
def test_the_last_row_is_right_or_declined(root, case):
    stored, expected = ENDS[case]
    backend = planted(root, stored)
    assert backend.checkpoints.last_row(backend.stat("s")) == expected
