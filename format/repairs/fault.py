"""One thing that is wrong with a session."""

import msgspec


class Fault(msgspec.Struct, frozen=True, gc=False):
    kind: str  # The name of the rule, as in `docs/repair.md`.
    seq: int | None  # As the stored log numbers its events. None if it concerns no one event.
    problem: str
    action: str | None = None  # What repair does about it. None if there is no safe repair.
