"""Reading part of a log: positions, ranges and the last row."""

from itertools import pairwise

import pytest

from turnlog.backends.contract import Backend
from turnlog.backends.reader import BLOCK_BYTES, LogReader
from turnlog.backends.testing.logs import (
    append,
    body,
    bulky_blocks,
    change,
    claimed,
    create,
    delete,
    header_line,
    present,
    replace,
    rows,
)
from turnlog.backends.testing.subject import Subject
from turnlog.format.errors import WriteConflictError


class SeekingConformance(Subject):
    """For a backend that has `checkpoints` and sets `LogReader.position`."""

    def test_a_position_skips_exactly_the_rows_given_so_far(self, backend: Backend, other: Backend) -> None:
        content = b"".join(blocks := bulky_blocks(6))
        create(backend, "s", *blocks)
        with backend.read("s") as reader:
            positions = _positions(reader)
        offsets = [0, *positions, len(content)]
        assert max(end - start for start, end in pairwise(offsets)) <= 3 * BLOCK_BYTES
        for offset, position in positions.items():
            _assert_same(body(other, "s", after=position), content[offset:])

    def test_a_read_from_a_position_gives_positions_too(self, backend: Backend) -> None:
        first = create(backend, "s", rows(0, 2))
        append(backend, "s", rows(2, 4))
        with backend.read("s", after=first) as reader:
            positions = _positions(reader)
        append(backend, "s", rows(4, 5))
        assert body(backend, "s", after=positions[len(rows(2, 4))]) == rows(4, 5)

    def test_positions_outlast_any_number_of_appends(self, backend: Backend, other: Backend) -> None:
        # A backend may merge small batches as the log grows, or when its writer closes.
        batches = [rows(seq, seq + 1, "x" * 1000) for seq in range(150)]
        content = b"".join(batches)
        at = create(backend, "s")
        positions = {0: at}
        with claimed(backend, "s") as claim:
            for number, batch in enumerate(batches, 1):
                at = claim.append(batch, at)
                if number in (1, 2, 70, 149):
                    positions[len(b"".join(batches[:number]))] = at
                if number == 5:
                    with other.read("s") as reader:
                        positions |= _positions(reader)
        for offset, position in positions.items():
            _assert_same(body(other, "s", after=position), content[offset:])

    def test_a_position_in_a_staged_log_is_good_once_that_log_is_live(self, backend: Backend, other: Backend) -> None:
        at = create(backend, "s", rows(0, 1), header=header_line("s", 0))
        blocks = bulky_blocks(4)
        with claimed(backend, "s") as claim:
            staged = claim.stage(header_line("s"), blocks)
            with claim.read_staged(staged) as reader:
                positions = _positions(reader)
            claim.commit(change(at, live=staged))
            claim.append(rows(0, 1), staged.revision)
        assert len(positions) >= 2
        for offset, position in positions.items():
            _assert_same(body(other, "s", after=position), b"".join([*blocks, rows(0, 1)])[offset:])

    def test_a_position_is_a_conflict_in_any_other_log(self, backend: Backend) -> None:
        create(backend, "s", rows(0, 3, "a"))
        with backend.read("s") as reader:
            position = _positions(reader)[len(rows(0, 3, "a"))]
        replace(backend, "s", rows(0, 3, "b"), rows(3, 6))
        for _ in range(2):
            with pytest.raises(WriteConflictError):
                body(backend, "s", after=position)
            with pytest.raises(WriteConflictError):
                _range(backend, position, backend.stat("s").live.revision)
            delete(backend, "s")
            create(backend, "s", rows(0, 3, "c"), rows(3, 6))

    def test_a_range_starts_at_its_position_and_reaches_at_least_its_end(self, backend: Backend) -> None:
        blocks = [*bulky_blocks(4), rows(0, 1), rows(1, 2)]
        content = b"".join(blocks)
        create(backend, "s", *blocks[:-2])
        with backend.read("s") as reader:
            positions: dict[int, str | None] = {0: None, **_positions(reader)}
        positions[len(content) - len(blocks[-1])] = append(backend, "s", blocks[-2])
        positions[len(content)] = append(backend, "s", blocks[-1])
        for start, end in [*pairwise(positions), (0, len(content))]:
            found = _range(backend, positions[start], str(positions[end]))
            assert len(found) >= end - start
            assert found.endswith(b"\n")
            _assert_same(found, content[start : start + len(found)])

    def test_the_last_row_follows_the_live_log(self, backend: Backend, other: Backend) -> None:
        def last_rows() -> set[bytes | None]:
            (listed,) = other.list()
            return {
                present(other.checkpoints).last_row(listed),
                present(backend.checkpoints).last_row(backend.stat("s")),
            }

        create(backend, "s")
        assert last_rows() == {b""}
        append(backend, "s", rows(0, 1))
        assert last_rows() == {rows(0, 1)}
        append(backend, "s", rows(1, 4))
        assert last_rows() == {rows(3, 4)}
        replace(backend, "s", *bulky_blocks(2), rows(0, 2, "new"))
        assert last_rows() == {rows(1, 2, "new")}

    @pytest.mark.parametrize("length", [100_000, 5 * BLOCK_BYTES])
    def test_a_long_last_row_is_given_whole_or_not_at_all(self, backend: Backend, length: int) -> None:
        create(backend, "s", rows(0, 1))
        append(backend, "s", rows(1, 2) + (long := rows(2, 3, "x" * length)))
        if (found := present(backend.checkpoints).last_row(backend.stat("s"))) is not None:
            _assert_same(found, long)


def _positions(reader: LogReader) -> dict[int, str]:
    """Read to the end, and give each position by the number of bytes that came before it."""
    positions, offset = {}, 0
    for block in reader.blocks():
        offset += len(block)
        if reader.position is not None:
            positions[offset] = reader.position
    return positions


def _range(backend: Backend, after: str | None, until: str) -> bytes:
    with present(backend.checkpoints).read_range("s", after, until) as reader:
        return b"".join(reader.blocks())


def _assert_same(found: bytes, expected: bytes) -> None:
    """Compare by digest, since pytest would take minutes to show how megabytes differ."""
    assert (len(found), hash(found)) == (len(expected), hash(expected))
