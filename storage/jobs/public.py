"""The jobs, under the names that `turnlog` gives them."""

from turnlog.jobs.copy.job import copy, follow
from turnlog.jobs.delete import delete, free_backups
from turnlog.jobs.redact import redact, rewrite_events
from turnlog.jobs.repair import repair
from turnlog.jobs.rewrite import move, upgrade
from turnlog.jobs.search.job import search
from turnlog.jobs.usage.job import UsageTable, usage
from turnlog.jobs.verify import Verdict, verify

__all__ = [
    "UsageTable",
    "Verdict",
    "copy",
    "delete",
    "follow",
    "free_backups",
    "move",
    "redact",
    "repair",
    "rewrite_events",
    "search",
    "upgrade",
    "usage",
    "verify",
]
