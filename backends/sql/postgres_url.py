"""From a PostgreSQL URL to the driver's arguments. Both libpq's and SQLAlchemy's ways of writing one are understood."""

import re
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import make_url
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import ArgumentError

from turnlog.format.errors import ConfigError

# The URL may override each of these. The last three end the wait for a server that has vanished.
_DEFAULTS = {
    "application_name": "turnlog",
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "tcp_user_timeout": "120000",
}
# Planning one of our statements takes the server longer than running it, so they are prepared early.
_PREPARE_AFTER_RUNS = 2
_URL = re.compile(r"(?P<start>[\w+]+://(?:[^:/@]*(?::[^@]*)?@)?)(?P<hosts>[^/?@]*)(?P<rest>[^@]*)")
_AT_SIGN_IN_QUERY = re.compile(r"[?&]\w+=.*@")


def connection_arguments(url: str) -> dict[str, Any]:
    """The keyword arguments for `psycopg.connect`."""
    given = _parse(url)
    if given is None:
        # The URL is not quoted: where it cannot be parsed, nobody knows which part is the password.
        raise ConfigError(
            "the URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE",
            hint="Write any other @ in it as %40",
        )
    if "prepare_threshold" in given:
        given["prepare_threshold"] = _prepare_threshold(str(given["prepare_threshold"]))
    return (
        _DEFAULTS | {"prepare_threshold": _PREPARE_AFTER_RUNS} | given | {"client_encoding": "utf8", "autocommit": True}
    )


def _parse(url: str) -> dict[str, Any] | None:
    match = _URL.fullmatch(url)
    # With a stray @, part of the password would be taken for the host, and be shown as that.
    if match is None or _AT_SIGN_IN_QUERY.search(url) or not url.isprintable():
        return None
    with suppress(ArgumentError, ValueError, psycopg.Error):
        # Only libpq reads a list of hosts or a percent-encoded socket path. SQLAlchemy reads the rest.
        hosts = conninfo_to_dict(f"postgresql://{match['hosts']}")
        dialect = PGDialect_psycopg()  # type: ignore[no-untyped-call]
        _, others = dialect.create_connect_args(make_url(match["start"] + match["rest"]))  # type: ignore[no-untyped-call]
        if re.fullmatch(r"[0-9,]*", str(hosts.get("port", ""))):
            return {**hosts, **others}
    return None


def _prepare_threshold(text: str) -> int | None:
    """The driver's one setting that is not text: how often a statement runs before it is prepared."""
    if text.lower() == "none":
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ConfigError("prepare_threshold in the URL is neither a whole number nor none")
    return int(text)
