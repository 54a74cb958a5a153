"""Finding every sign of a newer harness in a log that may be damaged too. Reading stops at the first."""

from collections.abc import Collection, Iterable, Iterator

from turnlog.format.header import Header
from turnlog.format.rows import Row
from turnlog.format.shapes import Scope, Unlisted, Violation, check_data, having, is_text, member, so_far, when
from turnlog.format.v4.catalog import CATALOG, ENTRY
from turnlog.format.v4.codec import V4Codec
from turnlog.format.v4.inbox import INBOX, QUEUES
from turnlog.format.v4.validator import Validator, check_alone, is_known

_QUEUE = having({"target": so_far(QUEUES.__contains__, "is an unknown queue")})
# The closed lists that the validator does not apply at the row itself.
_MORE_PAYLOADS = {CATALOG: ENTRY, INBOX: when(lambda data: is_text(member(data, "target")), _QUEUE)}


def unlisted_values(
    header: Header, rows: Iterable[Row], event_types: Collection[str]
) -> Iterator[tuple[Row, Unlisted]]:
    """Each row with a value outside a closed list. From the first fault on, rows are judged one by one."""
    codec, scope, validator = V4Codec(header), Scope(), Validator(header, event_types)
    is_sound = True
    for row in rows:
        try:
            codec.check(row)
            if is_sound := is_sound and row["seq"] == validator.next_seq:
                validator.check(row)
            elif is_known(row, event_types):
                check_alone(row, scope)
            if shape := _MORE_PAYLOADS.get(row["type"]):
                check_data(shape, row["data"], scope)
        except Violation as violation:
            is_sound = False
            if isinstance(violation, Unlisted):
                yield row, violation
