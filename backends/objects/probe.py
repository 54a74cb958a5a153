"""Checks that a server's conditional create is atomic, before turnlog relies on it to keep writers apart.

Some servers ignore the condition. Others test it and then store the object, with nothing to keep a second request out
in between. On either, two writers would both be told that their append was stored, and one append would be lost.
"""

import hashlib
import logging
from collections import Counter

from turnlog.backends.objects import layout
from turnlog.backends.objects.blobs import CONCURRENT_REQUESTS, Blobs, concurrently
from turnlog.format.errors import ConfigError, TurnlogError

logger = logging.getLogger(__name__)

# One race can end well by luck, so there are several.
_RACES = 12
_RACERS = 4

# The servers that have passed in this process. One race will do for a further store on one of them.
_passed: set[str] = set()


def check_server(blobs: Blobs) -> None:
    """Raise `ConfigError` unless the server lets exactly one of several concurrent creates of an object succeed.

    A sound server may take seconds to settle a race, so a pass is recorded in the store. The record is named after
    the server: it does not count for a copy of the store elsewhere, or once the server reports another version.
    """
    server = hashlib.sha256((blobs.driver.server_identity() or blobs.location).encode(errors="replace")).hexdigest()[
        :32
    ]
    record = f"{layout.PROBES}/passed-{server}"
    if blobs.get(record) is not None and not blobs.create(record, b""):
        return
    if _most_winners(blobs, 1 if server in _passed else _RACES) > 1:
        raise ConfigError(
            "the server's conditional creates (If-None-Match, on S3) are not atomic: it let several writers create "
            "the same object, so it could lose appends",
            hint="Upgrade the server or use another one. The store can still be read and copied from",
            location=blobs.location,
        )
    blobs.create(record, b"")
    _passed.add(server)


def _most_winners(blobs: Blobs, races: int) -> int:
    """Race for some new objects, and return the largest number of creates that succeeded for one of them."""
    folder = f"{layout.PROBES}/{layout.fresh_name()}"
    paths = [f"{folder}/{race}" for race in range(races)]
    attempts = [path for path in paths for _ in range(_RACERS)]
    winners: Counter[str] = Counter()
    try:
        # In batches that start together. In one long queue, the racers for an object would drift apart.
        for start in range(0, len(attempts), CONCURRENT_REQUESTS):
            batch = attempts[start : start + CONCURRENT_REQUESTS]
            outcomes = concurrently(lambda path: blobs.create(path, layout.fresh_name().encode()), batch)
            winners.update(path for path, created in zip(batch, outcomes, strict=True) if created)
    finally:
        try:
            blobs.remove(paths)
            blobs.remove_old_versions(folder)
        except TurnlogError as error:
            logger.warning("could not remove the probe's objects: %s", error)
    return max(winners.values(), default=0)
