"""One thing that is wrong with a session."""

import msgspec


class Fault(msgspec.Struct, frozen=True, gc=False):
    kind: str  # The name of the rule, as in `docs/repair.md`.
    seq: int | None  # As the stored log numbers its events. None if it concerns no one event.
    problem: str
    action: str | None = None  # What repair does about it. None if there is no safe repair.


# The one kind that the user's word can make repairable.
UNKNOWN_TYPE = "unknown-type"


def unaccepted_form(departure: str, seq: int | None = None) -> Fault:
    """Something that turnlog reads past, and that a v4 log written by turnlog no longer has or may have."""
    return Fault(
        "unaccepted-form", seq, f"the harness would refuse it, or stop short, for {departure}", "rewrite the log as v4"
    )
