from tests.format.event_types_page import COMMAND, PAGE, render
from turnlog.format.v4.event_types import GROUPS, KNOWN_TYPES


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), f"docs/event-types.md is stale. Run: {COMMAND}"


def test_no_type_is_declared_twice():
    assert sum(map(len, GROUPS.values())) == len(KNOWN_TYPES)
