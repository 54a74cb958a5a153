"""The record of one thing that is wrong with a session."""

import msgspec

from turnlog.format.header import CURRENT_VERSION

# The one kind of fault that the user can make repairable, by naming the type.
UNKNOWN_TYPE = "unknown-type"


class Fault(msgspec.Struct, frozen=True, gc=False):
    """One thing that is wrong with a session, and what repair does about it."""

    kind: str  # As listed in `docs/repair.md`.
    seq: int | None  # As the stored log numbers its events. None if it concerns no single event.
    problem: str
    action: str | None = None  # None if there is no safe repair.
    unknown_type: str | None = None  # For the kind `unknown-type`, the name to give to `--ignore-type`.


def unaccepted_form(departure: str, seq: int | None = None) -> Fault:
    """The fault for something that turnlog reads and the harness does not. Rewriting the log settles it."""
    problem = f"the harness would refuse it, or stop short, for {departure}"
    return Fault("unaccepted-form", seq, problem, f"rewrite the log as v{CURRENT_VERSION}")
