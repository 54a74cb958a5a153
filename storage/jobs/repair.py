"""Repairing many sessions, each subagent before its parent, whose events depend on it."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from turnlog.core.repair import Request
from turnlog.filter import Filter
from turnlog.jobs.runner import Job
from turnlog.report import Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor


def repair(
    store: Store,
    ids: Iterable[str] | None = None,
    *,
    apply: bool = False,
    ignore_types: Iterable[str] = (),
    salvage: bool = False,
    where: Filter | None = None,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> Report:
    """`Store.repair` for each session. An outcome is a `Repair` unless its status is `failed`."""
    from turnlog.core.repair import apply as repairing

    request = Request.of(apply, ignore_types, salvage)
    job = Job(store, ids, where, progress, with_subagents=False)
    request = request.with_listing(job.entries.values())
    waves = job.relations.children_first(job.ids)
    # A repair may create a session, which a folder refuses for as long as it has both encodings.
    first = [[each for each in wave if each in request.wrong_encoding] for wave in waves]
    rest = [[each for each in wave if each not in request.wrong_encoding] for wave in waves]
    return job.run(partial(repairing.repair, request=request), executor, filter(None, first + rest))
