"""The codecs and steps of this build, joined into one way from any stored version to the current one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from turnlog.format.codec import Codec
from turnlog.format.errors import REPAIR_HINT, UnsupportedFormatError
from turnlog.format.header import CURRENT_VERSION, Header, version_gap
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row, Run
from turnlog.format.shapes import Violation
from turnlog.format.step import Circumstances, Step
from turnlog.format.v0.codec import V0Codec
from turnlog.format.v0.to_v1 import V0ToV1
from turnlog.format.v1.codec import V1Codec
from turnlog.format.v1.to_v2 import V1ToV2
from turnlog.format.v2.codec import V2Codec
from turnlog.format.v2.to_v3 import V2ToV3
from turnlog.format.v3.codec import V3Codec
from turnlog.format.v3.to_v4 import V3ToV4
from turnlog.format.v4.codec import V4Codec


class Chain:
    """Building one raises ValueError unless there is exactly one way up from the oldest codec's version."""

    def __init__(self, codecs: Sequence[type[Codec]], steps: Sequence[type[Step]], current: int) -> None:
        self.current = current
        self._codecs = {codec.version: codec for codec in codecs}
        versions = range(min(self._codecs, default=current), current + 1)
        if sorted(codec.version for codec in codecs) != list(versions):
            raise ValueError(f"each version up to v{current}, and no other, needs exactly one codec")
        self._steps: dict[int, type[Step]] = {}
        for step in steps:
            if step.target != step.source + 1:
                raise ValueError(f"step {step.name} is not between adjacent versions")
            if step.target > current:
                raise ValueError(f"step {step.name} goes beyond the current version, v{current}")
            if step.source in self._steps:
                raise ValueError(f"the step from v{step.source} is doubled")
            if any(step.name == other.name for other in self._steps.values()):
                raise ValueError(f"two steps are named {step.name}")
            self._steps[step.source] = step
        for version in versions[:-1]:
            if version not in self._steps:
                raise ValueError(f"the step from v{version} is missing")

    def codec(self, header: Header, departures: set[str] | None = None) -> Codec:
        self._require_path(header)
        return self._codecs[header.version](header, departures)

    def header(self, header: Header) -> Header:
        """The header as it is in the chain's current version."""
        self._require_path(header)
        while header.version < self.current:
            header = self._next_header(header)
        return header

    def migrate(self, header: Header, rows: Iterable[Any], circumstances: Circumstances) -> Iterator[Row]:
        """Take the rows that a codec gave up to the current version. Lazy, and the rows are changed in place."""
        self._require_path(header)
        while header.version < self.current:
            target = self._next_header(header)
            rows = _run(self._steps[header.version], header, target, rows, circumstances)
            header = target
        return iter(rows)

    def _require_path(self, header: Header) -> None:
        if header.version not in self._codecs:
            raise UnsupportedFormatError(version_gap(header.version, self.current))

    def _next_header(self, header: Header) -> Header:
        step = self._steps[header.version]
        target = step.convert_header(header)
        declares_cut = target.is_seeded and self._codecs[step.target].declares_cut
        if target.version != step.target or (target.declared_cut is not None) != declares_cut:
            raise _refusal(step, "its header", f"the result is no v{step.target} header")
        return target


def _run(
    kind: type[Step], header: Header, target: Header, rows: Iterable[Any], circumstances: Circumstances
) -> Iterator[Row]:
    # Earlier stages turn their violations into public errors, so any that is caught here is this step's.
    row: Any = None
    try:
        step = kind(header, circumstances)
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
        raise _refusal(kind, row or "its start", str(violation)) from None


def _refusal(step: type[Step], where: str, cause: str) -> UnsupportedFormatError:
    hint = None if "turnlog repair" in cause else REPAIR_HINT
    return UnsupportedFormatError(f"{step.name} refuses this format v{step.source} log at {where}: {cause}", hint=hint)


_CODECS_TO_V3 = (V0Codec, V1Codec, V2Codec, V3Codec)
_STEPS_TO_V3 = (V0ToV1, V1ToV2, V2ToV3)

CHAIN = Chain((*_CODECS_TO_V3, V4Codec), (*_STEPS_TO_V3, V3ToV4), CURRENT_VERSION)
# Reads a child as evidence for its parent. It stops before the step that needs evidence, so it never recurses.
EVIDENCE_CHAIN = Chain(_CODECS_TO_V3, _STEPS_TO_V3, 3)
