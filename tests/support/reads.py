"""Watching how much of its logs a store reads."""

from contextlib import contextmanager

import pytest


class Reads:
    def __init__(self):
        self.rows = 0


@contextmanager
def counting_rows(store):
    """Counts the rows that the store's backend hands out."""
    reads = Reads()

    def watched(open_reader):
        def open_watched(*arguments, **options):
            reader = open_reader(*arguments, **options)
            if "blocks" not in vars(reader):  # `read_range` may go through `read`.
                blocks = reader.blocks
                reader.blocks = lambda: map(count, blocks())
            return reader

        return open_watched

    def count(block):
        reads.rows += block.count(b"\n")
        return block

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store._backend, "read", watched(store._backend.read))
        patch.setattr(store._backend.checkpoints, "read_range", watched(store._backend.checkpoints.read_range))
        yield reads
