"""Working ahead on threads changes neither the results nor their order, whatever happens to the threads."""

import os
import threading

import pytest

from turnlog.backends.zstd.workers import map_ahead
from turnlog.format.limits import MIB

ITEMS = [bytes([number]) * MIB for number in range(12)]


def first_byte(item):
    return item[0]


@pytest.mark.parametrize("threads", [1, 2])
def test_results_come_in_order_and_only_a_few_items_are_taken_early(threads):
    items, results = iter(ITEMS), []
    for result in map_ahead(first_byte, items, threads):
        results.append(result)
        assert len(ITEMS) - items.__length_hint__() <= len(results) + 2 * threads
    assert results == list(range(12))


def test_only_long_input_goes_to_a_thread():
    def is_on_callers_thread(item):
        return threading.get_ident() == caller

    caller = threading.get_ident()
    assert list(map_ahead(is_on_callers_thread, [b"a", b"b", ITEMS[0], b"c"], 1)) == [True, True, False, False]


def test_an_error_in_taking_an_item_comes_after_the_results_before_it():
    def items():
        yield from ITEMS[:5]
        raise OSError("damaged")

    results = []
    with pytest.raises(OSError, match="damaged"):
        results.extend(map_ahead(first_byte, items(), 2))
    assert results == [0, 1, 2, 3, 4]


def test_closing_early_ends_the_threads():
    before = set(threading.enumerate())
    results = map_ahead(first_byte, ITEMS, 2)
    next(results)
    assert set(threading.enumerate()) > before
    results.close()
    assert set(threading.enumerate()) <= before


def test_it_goes_on_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert list(map_ahead(first_byte, ITEMS, 2)) == list(range(12))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_gets_the_rest():
    parent, forked = os.getpid(), threading.Event()

    def held_up(item):
        if item[0] and os.getpid() == parent:
            forked.wait()
        return item[0]

    results = map_ahead(held_up, ITEMS, 2)
    next(results)
    if not (child := os.fork()):
        os._exit(list(results) != list(range(1, 12)))
    forked.set()
    assert list(results) == list(range(1, 12))
    assert os.waitpid(child, 0)[1] == 0
