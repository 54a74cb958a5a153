from tests.format.event_types_page import COMMAND, EXAMPLES, PAGE, render
from turnlog.format.current import GROUPS, KNOWN_TYPES


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), f"docs/event-types.md is stale. Run: {COMMAND}"


def test_the_examples_are_a_valid_session(store):
    store.create("s").close()
    store.append("s", [event for _, event in EXAMPLES], at=0)
    assert [message["id"] for message in store.read("s").messages()] == ["m1", "m5"]


def test_no_type_is_declared_twice():
    assert sum(map(len, GROUPS.values())) == len(KNOWN_TYPES)
