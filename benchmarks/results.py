"""What a run found. `Run` is the JSON file's shape. A figure that could not be measured is NaN, and null in JSON."""

import math
import statistics
from typing import Literal

import msgspec

Bound = Literal["at least", "at most", "exactly"]


class MeasurementError(Exception):
    """The work failed or was not done, so its time means nothing."""


class Sample(msgspec.Struct, frozen=True):
    """One process."""

    seconds: float
    peak_mib: float = math.nan
    facts: dict[str, int] = {}  # Such as the events read. Samples of the same work must agree on them.


class Series(msgspec.Struct, frozen=True):
    """The samples of one measurement, or none and the reason."""

    samples: list[Sample]
    error: str | None = None
    stored_bytes: int | None = None

    @property
    def seconds(self) -> float:
        return statistics.median([sample.seconds for sample in self.samples] or [math.nan])

    @property
    def peak_mib(self) -> float:
        return statistics.median([sample.peak_mib for sample in self.samples] or [math.nan])

    def fact(self, name: str) -> float:
        return self.samples[0].facts[name] if self.samples else math.nan


class Target(msgspec.Struct, frozen=True):
    what: str
    measured: float
    bound: Bound
    limit: float
    unit: str
    verdict: Literal["met", "MISSED", "not measured"]


def target(what: str, measured: float, bound: Bound, limit: float, unit: str = "×") -> Target:
    if math.isnan(measured):
        return Target(what, measured, bound, limit, unit, "not measured")
    met = {"at least": measured >= limit, "at most": measured <= limit, "exactly": measured == limit}[bound]
    return Target(what, measured, bound, limit, unit, "met" if met else "MISSED")


class Outcome(msgspec.Struct, frozen=True):
    """One case. Ratios in its table are against the first series."""

    title: str
    series: dict[str, Series] = {}
    targets: list[Target] = []
    stages: dict[str, float] = {}  # Seconds in each part of a restore.
    error: str | None = None  # Why nothing could be measured.

    @property
    def errors(self) -> list[str]:
        own = [self.error] if self.error else []
        return own + [f"{label}: {series.error}" for label, series in self.series.items() if series.error]


class Run(msgspec.Struct, frozen=True):
    setting: dict[str, str]  # The machine, the versions and the scale.
    cases: dict[str, Outcome]
