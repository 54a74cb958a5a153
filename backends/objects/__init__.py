"""Stores behind an fsspec URL: turnlog's own object layout, and the harness's sessions folders."""

from collections.abc import Mapping
from typing import Any

from turnlog.backends.contract import Backend
from turnlog.backends.objects.files import Files
from turnlog.backends.objects.remote import RemoteBackend
from turnlog.backends.registry import without_password
from turnlog.format.errors import ConfigError


def open_fsspec(url: str, options: Mapping[str, Any]) -> Backend:
    """Open the store at an fsspec URL. `options` are the filesystem's storage options."""
    if url.partition("://")[0].lower() not in ("s3", "s3a"):
        return RemoteBackend(Files(url, options))
    try:
        from turnlog.backends.objects.s3 import Bucket
    except ImportError as error:
        raise ConfigError(
            "s3:// needs s3fs", hint="Run: pip install 'turnlog[s3]'", location=without_password(url)
        ) from error
    return RemoteBackend(Bucket(url, options))
