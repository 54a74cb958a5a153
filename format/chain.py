"""The table of codecs and steps, and the code that takes a log through them to the current version.

A version is a folder in `format/`. Code outside `format/` reaches the latest one only through `current.py`. To add
version 5:

1. Make `v5/`, with a `Codec` subclass whose `version` is 5. Add the rules and event types that changed. What did not
   change can be imported from `v4`. Older codecs and steps stay as they are.
2. Write the step in `v4/to_v5.py`, as a subclass of `Step`. Set its `name`, `source`, `target` and `source_types`. If
   it has to know about the session's subagents, set `needs_children = True`.
3. Add the codec to `CODECS` and the step to `STEPS` here. In `header.py`, raise `CURRENT_VERSION` and describe any new
   members. In `current.py`, import the codec, and whatever else changed, from `v5`.
4. In `pyproject.toml`, add the package beside each mention of `turnlog.format.v4`.
5. Add a golden log in `tests/format/golden/`. The older ones stay, and their expected results go through the new step.
   Run `python -m tests.format.event_types_page` to regenerate the list of event types.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from turnlog.format.codec import Codec
from turnlog.format.errors import REPAIR_HINT, UnsupportedFormatError
from turnlog.format.header import CURRENT_VERSION, Header, unsupported_version
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row, Run
from turnlog.format.shapes import Violation
from turnlog.format.step import Step, StepContext
from turnlog.format.v0.codec import V0Codec
from turnlog.format.v0.to_v1 import V0ToV1
from turnlog.format.v1.codec import V1Codec
from turnlog.format.v1.to_v2 import V1ToV2
from turnlog.format.v2.codec import V2Codec
from turnlog.format.v2.to_v3 import V2ToV3
from turnlog.format.v3.codec import V3Codec
from turnlog.format.v3.to_v4 import V3ToV4
from turnlog.format.v4.codec import V4Codec

CODECS = (V0Codec, V1Codec, V2Codec, V3Codec, V4Codec)
STEPS = (V0ToV1, V1ToV2, V2ToV3, V3ToV4)


class Chain:
    """Converts logs from any stored version to the current one.

    Building one raises ValueError unless every version has one codec and every older version has one step.
    """

    def __init__(self, codecs: Sequence[type[Codec]], steps: Sequence[type[Step]], current: int) -> None:
        self.current = current
        self._codecs = {codec.version: codec for codec in codecs}
        versions = range(min(self._codecs, default=current), current + 1)
        if sorted(codec.version for codec in codecs) != list(versions):
            raise ValueError(f"each version up to v{current}, and no other, needs exactly one codec")
        self._steps: dict[int, type[Step]] = {}
        for step in steps:
            self._add(step)
        for version in versions[:-1]:
            if version not in self._steps:
                raise ValueError(f"the step from v{version} is missing")

    def codec(self, header: Header, departures: set[str] | None = None) -> Codec:
        """A decoder for the rows of the log that has this header."""
        self._require_known(header.version)
        return self._codecs[header.version](header, departures)

    def steps_from(self, version: int) -> list[type[Step]]:
        """The steps that a log of this version goes through, in order."""
        self._require_known(version)
        return [self._steps[source] for source in range(version, self.current)]

    def needs_children(self, version: int | None) -> bool:
        """Whether reading a log of this version takes evidence about its subagents. False if it cannot be read."""
        return version in self._codecs and any(step.needs_children for step in self.steps_from(version))

    def header(self, header: Header) -> Header:
        """The header converted to the current version."""
        for step in self.steps_from(header.version):
            header = self._converted_header(step, header)
        return header

    def migrate(
        self,
        header: Header,
        rows: Iterable[Any],
        context: StepContext,
        steps: Iterable[type[Step]] | None = None,
        *,
        batched: bool = False,
    ) -> Iterator[Row]:
        """Convert a codec's rows to the current version, or only through `steps`. Lazy, and changes rows in place.

        `batched` is faster, and holds a few hundred rows at a time.
        """
        for step in self.steps_from(header.version) if steps is None else steps:
            target = self._converted_header(step, header)
            rows = _run(step, header, target, _in_batches(rows) if batched else rows, context)
            header = target
        return _in_batches(rows) if batched else iter(rows)

    def _add(self, step: type[Step]) -> None:
        if step.target != step.source + 1:
            raise ValueError(f"step {step.name} is not between adjacent versions")
        if step.target > self.current:
            raise ValueError(f"step {step.name} goes beyond the current version, v{self.current}")
        if step.source in self._steps:
            raise ValueError(f"the step from v{step.source} is doubled")
        if any(step.name == other.name for other in self._steps.values()):
            raise ValueError(f"two steps are named {step.name}")
        self._steps[step.source] = step

    def _require_known(self, version: int) -> None:
        if version not in self._codecs:
            unsupported_version(version, self.current).require()

    def _converted_header(self, step: type[Step], header: Header) -> Header:
        target = step.convert_header(header)
        declares_cut = target.is_seeded and self._codecs[step.target].declares_cut
        if target.version != step.target or (target.declared_cut is not None) != declares_cut:
            raise _refusal(step, header.version, "its header", Violation(f"the result is no v{step.target} header"))
        return target


def _run(kind: type[Step], header: Header, target: Header, rows: Iterable[Any], context: StepContext) -> Iterator[Row]:
    # Earlier stages turn their violations into public errors, so any that is caught here is this step's.
    row: Any = None
    try:
        step = kind(header, context)
        scope, convert = step.scope, step.convert
        for row in rows:
            scope.seq = row.seq if type(row) is Run else row["seq"]
            yield from convert(row)
        row = "its end"
        yield from step.finish()
        if target.declared_cut not in (None, step.cut):
            raise Violation(f"the inherited part ends at {step.cut}, not at {target.declared_cut} as declared")
    except Violation as violation:
        if isinstance(row, dict | Run):
            row = f"seq {scope.seq} ({'packed chunks' if isinstance(row, Run) else quote(row['type'])})"
        raise _refusal(kind, context.stored_version, row or "its start", violation) from None


def _in_batches(rows: Iterable[Any]) -> Iterator[Any]:
    """The same rows, made many at a time. A step that runs for a while keeps its code in the processor's caches."""
    rows = iter(rows)
    while True:
        batch: list[Any] = []
        try:
            batch.extend(islice(rows, 64))
        except Exception:
            yield from batch  # A later step may refuse one of these, and the earliest fault is the one to name.
            raise
        if not batch:
            return
        yield from batch


def _refusal(step: type[Step], stored_version: int, where: str, violation: Violation) -> UnsupportedFormatError:
    finding = f"{step.name} refuses this format v{stored_version} log at {where}: {violation}"
    return UnsupportedFormatError(finding, hint=violation.hint or REPAIR_HINT)


CHAIN = Chain(CODECS, STEPS, CURRENT_VERSION)
