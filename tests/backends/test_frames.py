import io
import random
import tracemalloc
from itertools import accumulate

import pytest
import zstandard

from turnlog.backends.filereader import FileReader, inspect_file
from turnlog.backends.reader import BLOCK_BYTES
from turnlog.backends.records import StoredLog
from turnlog.backends.testing.logs import bulky_blocks, header_line, rows
from turnlog.backends.zstd import frames, readahead
from turnlog.backends.zstd.codec import compress
from turnlog.format.errors import CorruptLogError, UnsupportedFormatError
from turnlog.format.limits import MIB

HEADER = header_line("s")
BATCHES = [rows(0, 2), rows(2, 3), rows(3, 6)]
FRAMES = [compress(text) for text in (HEADER, *BATCHES)]
SOUND, TEXT = b"".join(FRAMES), b"".join(BATCHES)
STARTS = [0, *accumulate(map(len, FRAMES))]
SKIPPABLE = b"\x50\x2a\x4d\x18\x03\0\0\0abc"


def reader_of(stored):
    return FileReader("s", StoredLog("log", 4, "here", len(stored), 0, ""), io.BytesIO(stored), compressed=True)


def read(stored):
    with reader_of(stored) as reader:
        return b"".join(reader.blocks()), reader.torn_tail, reader.departures


def streamed(*blocks, **parameters):
    """One frame without a content size, and a block for each text."""
    parameters = zstandard.ZstdCompressionParameters(write_checksum=True, **parameters)
    encoder = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    flushed = [encoder.compress(text) + encoder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for text in blocks]
    return b"".join(flushed) + encoder.flush()


def uncompressed(text):
    return frames.MAGIC + b"\x00\x58" + (len(text) << 3 | 1).to_bytes(3, "little") + text


def flipped(stored, offset, bit=0x10):
    return stored[:offset] + bytes([stored[offset] ^ bit]) + stored[offset + 1 :]


def test_a_log_is_written_as_its_header_alone_and_then_checksummed_frames_of_about_a_block():
    blocks = [rows(n, n + 1, "x" * 100_000) for n in range(25)]
    written = list(frames.compress_log(HEADER, blocks))
    texts = [zstandard.decompress(frame) for frame in written]
    assert texts == [HEADER, b"".join(blocks[:10]), b"".join(blocks[10:20]), b"".join(blocks[20:])]
    assert all(zstandard.get_frame_parameters(frame).has_checksum for frame in written)


@pytest.mark.parametrize("length", [0, 100, *range(BLOCK_BYTES - 480, BLOCK_BYTES - 100, 20), 3 * BLOCK_BYTES])
def test_a_sound_file_is_not_walked_wherever_its_text_ends(monkeypatch, length):
    monkeypatch.delattr(frames, "_Frames")
    text = rows(0, 1, "x" * length)
    assert read(FRAMES[0] + compress(text)) == (text, b"", [])


def test_frames_may_be_empty_unchecked_unsized_or_split_a_row():
    stored = FRAMES[0] + compress(b"") + zstandard.compress(TEXT[:10]) + streamed(TEXT[10:]) + zstandard.compress(b"")
    assert read(stored) == (TEXT, b"", [])
    assert read(stored + b"\x28") == (TEXT, b"\x28", [])


def test_a_last_frame_cut_at_any_byte_keeps_its_finished_blocks():
    last = streamed(*(rows(n, n + 3) for n in (6, 9, 12)))
    kept = []
    for cut in range(1, len(last)):
        text, tail, departures = read(SOUND + last[:cut])
        assert (text, tail, departures) == (rows(0, text.count(b"\n")), last[:cut], [])
        kept.append(text.count(b"\n"))
    assert kept == sorted(kept)
    assert set(kept) == {6, 9, 12, 15}


def test_an_uncompressed_block_cut_at_any_byte_keeps_its_whole_rows_and_gains_nothing():
    last = uncompressed(rows(6, 14))
    for cut in range(1, len(last)):
        assert read(SOUND + last[:cut]) == (rows(0, 6 + last[9:cut].count(b"\n")), last[:cut], [])


def test_a_large_torn_frame_gives_each_row_once():
    text = b"".join(bulky_blocks(4))
    last = compress(text)[:-100_000]
    found, tail, _ = read(SOUND + last)
    assert (TEXT + text).startswith(found)
    assert (len(text) - 400_000 < len(found) < len(text), tail == last) == (True, True)


@pytest.mark.parametrize(
    ("tail", "departures"),
    [
        (b"\0" * 3, []),
        (b"abc", []),
        (b"\0" * 4, ["zero padding at the end"]),
        (b"\0" * 3 * MIB, ["zero padding at the end"]),
        (FRAMES[3][:20] + b"\0" * 4096, ["zero padding at the end"]),
        (b"no frame\n", ["trailing bytes that are no frame"]),
        (compress(b'{"type":'), ["a whole zstd frame that ends inside the last row"]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_trailing_bytes_are_a_torn_tail_and_a_departure_if_the_harness_refuses_them(tail, departures):
    assert read(SOUND + tail) == (TEXT, tail, departures)


def test_zero_padding_does_not_take_in_a_checksum_that_ends_in_zero():
    text = next(text for n in range(10_000) if compress(text := rows(n, n + 1)).endswith(b"\0"))
    assert read(FRAMES[0] + compress(text) + b"\0" * 9)[:2] == (text, b"\0" * 9)


@pytest.mark.parametrize(
    "stored",
    [
        compress(HEADER + TEXT),
        compress(HEADER[:-1]) + compress(b"\n" + TEXT),
        compress(b"") + SOUND,
    ],
    ids=["one frame", "no LF", "empty"],
)
def test_a_first_frame_that_is_not_the_header_alone_is_read_with_a_departure(stored):
    assert read(stored) == (TEXT, b"", ["a first zstd frame that is not the header line alone"])


@pytest.mark.parametrize("tail", [b"", b"\x28"])
@pytest.mark.parametrize("offset", STARTS)
def test_a_skippable_frame_is_passed_over_with_a_departure(monkeypatch, offset, tail):
    for cut_bytes in range(8, len(SOUND), 7):
        monkeypatch.setattr(readahead, "_READ_BYTES", cut_bytes)
        monkeypatch.setattr(readahead, "_FIRST_RUN_BYTES", cut_bytes)
        text, torn_tail, departures = read(SOUND[:offset] + SKIPPABLE + SOUND[offset:] + tail)
        assert (text, torn_tail, departures[-1:]) == (TEXT, tail, ["a skippable zstd frame"])


def test_bytes_that_only_look_like_a_skippable_frame_are_none():
    text = SKIPPABLE + TEXT
    assert read(FRAMES[0] + uncompressed(text)) == (text, b"", [])


def test_a_long_header_is_no_departure():
    header = header_line("s", cwd="/" + random.Random(1).randbytes(200_000).hex())
    assert read(compress(header) + FRAMES[1]) == (BATCHES[0], b"", [])


def test_no_flipped_bit_before_the_last_frame_passes_for_a_shorter_or_different_log():
    for offset in range(STARTS[1], STARTS[3]):
        frame = 1 if offset < STARTS[2] else 2
        for bit in range(8):
            given = []
            try:
                given.extend(reader_of(flipped(SOUND, offset, 1 << bit)).blocks())
            except (CorruptLogError, UnsupportedFormatError) as error:
                assert "byte " in str(error)
                assert b"".join(given) in (b"".join(BATCHES[: frame - 1]), b"".join(BATCHES[:frame]))
            else:
                assert b"".join(given) == TEXT  # Some bits of a frame mean nothing.


@pytest.mark.parametrize(
    "damaged",
    [FRAMES[2][:15], b"garbage", b"\0" * 100, flipped(FRAMES[2], len(FRAMES[2]) - 1), uncompressed(b"x" * 9999)[:20]],
    ids=["cut short", "garbage", "zeros", "checksum", "block size"],
)
def test_damage_with_a_whole_frame_after_it_is_corrupt_at_its_offset(damaged):
    with pytest.raises(CorruptLogError, match=f"byte {STARTS[2]}"):
        read(SOUND[: STARTS[2]] + damaged + FRAMES[3])


def test_all_rows_before_a_damaged_frame_come_out_and_none_of_it():
    blocks = bulky_blocks(5)
    stored = list(frames.compress_log(HEADER, blocks))
    stored[4] = flipped(stored[4], len(stored[4]) - 1)
    given = []
    with pytest.raises(CorruptLogError, match=f"byte {sum(map(len, stored[:4]))} .*checksum"):
        given.extend(reader_of(b"".join(stored)).blocks())
    assert (b"".join(given) == b"".join(blocks[:3])) is True


def test_a_tail_full_of_magic_numbers_is_refused_without_trying_each():
    with pytest.raises(CorruptLogError, match=f"byte {len(SOUND)}"):
        read(SOUND + b"junk" + frames.MAGIC * 1_000_000)


def test_a_window_is_accepted_up_to_the_limit_and_refused_by_name_beyond():
    assert read(FRAMES[0] + streamed(TEXT, window_log=27))[0] == TEXT
    for stored in (FRAMES[0] + streamed(TEXT, window_log=28), streamed(HEADER, window_log=28)):
        with pytest.raises(UnsupportedFormatError, match=r"window.*128 MiB"):
            read(stored)


@pytest.mark.slow
@pytest.mark.parametrize("tail", [b"", b"\x28"])
def test_a_bomb_is_read_in_bounded_memory(tail):
    stored = FRAMES[0] + streamed(*[b"\n" * MIB] * 300) + tail
    tracemalloc.start()
    try:
        assert sum(map(len, reader_of(stored).blocks())) == 300 * MIB
        assert tracemalloc.get_traced_memory()[1] < 60 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("stored", "status", "reason"),
    [
        (b"", "malformed", "no complete header"),
        (FRAMES[0][:20], "malformed", "no complete header"),
        (HEADER, "malformed", "zstd frame"),
        (flipped(FRAMES[0], len(FRAMES[0]) - 1), "malformed", "checksum"),
        (streamed(*[b"x" * MIB] * 300), "malformed", "limit"),
        (compress(header_line("s", 5)) + b"garbage" + SOUND, "unsupported", "newer"),
        (compress(header_line("s", 5) + b"\xff" * 99) + b"garbage" + SOUND, "unsupported", "newer"),
    ],
    ids=range(7),
)
def test_a_file_without_a_usable_header_gets_a_reason(stored, status, reason):
    inspection = inspect_file(io.BytesIO(stored), len(stored), compressed=True)
    assert (inspection.status, reason in inspection.reason) == (status, True)
