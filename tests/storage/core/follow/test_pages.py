"""Pages of a log that has no checkpoint, as those of the harness have not."""

import pytest

import turnlog
from tests.support.logs import plant, turns
from tests.support.reads import counting_rows


@pytest.mark.parametrize("call", ["messages", "transcript"])
def test_only_the_first_page_takes_a_full_read(tmp_path, call):
    with turnlog.open(f"jsonl://{tmp_path}/sessions") as store:
        plant(store, "s", 4, turns(3000, says="hi" * 200))
        page = getattr(store, call)
        first = page("s", last=3)
        with counting_rows(store) as reads:
            assert page("s", last=3) == first
        assert 0 < reads.rows < 27_000 / 4
        assert first == page("s")[-3:]
