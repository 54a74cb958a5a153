"""Makes docs/event-types.md. From the checkout: python -m tests.format.event_types_page"""

from pathlib import Path

from turnlog.format.header import CURRENT_VERSION
from turnlog.format.v4.event_types import GROUPS

PAGE = Path(__file__).parents[2] / "docs" / "event-types.md"
COMMAND = "python -m tests.format.event_types_page"

_INTRODUCTION = f"""<!-- Made from format/v4/event_types.py by `{COMMAND}`. Do not edit. -->
# Event types

These are the types of format v{CURRENT_VERSION} that this build knows.
An event of any other type refuses its whole session, unless it has `"ignorable": true` or the store was opened with
that type in `event_types`. To keep data of your own in a log that the harness still opens, use an ignorable type such
as `plugin:acme/state`. [The format page](format.md) describes the log around the events.
"""


def render():
    sections = [
        f"## {title}\n\n| Type | Meaning |\n|---|---|\n"
        + "".join(f"| `{kind}` | {meaning} |\n" for kind, meaning in types.items())
        for title, types in GROUPS.items()
    ]
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
