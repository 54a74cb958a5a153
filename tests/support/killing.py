"""Killing a process just before one of the calls with which it changes a store."""

import multiprocessing
import os
import sys
from contextlib import ExitStack
from itertools import count

import turnlog

_KILLED = 9
_CHANGING_CALLS = [
    ("os", None, ["write", "fsync", "fdatasync", "link", "replace", "unlink", "ftruncate", "mkdir", "rmdir"]),
    ("turnlog.backends.sql.sqlite_file", "SqliteConnection", ["commit"]),
    ("turnlog.backends.sql.postgres_connection", "PostgresConnection", ["send"]),
    ("turnlog.backends.objects.s3", "Bucket", ["create", "put", "remove"]),
]


def is_killed_at(number, work, *stores):
    """Call `work` with these stores, opened anew in a process that dies at that call. False if it finishes first."""

    def child():
        calls = count()

        def fatal(function):
            return lambda *args, **kwargs: os._exit(_KILLED) if next(calls) == number else function(*args, **kwargs)

        with ExitStack() as stack:
            opened = [stack.enter_context(turnlog.Store(store.settings)) for store in stores]
            for module, class_name, names in _CHANGING_CALLS:
                if module in sys.modules:  # Only then is such a store in use.
                    owner = getattr(sys.modules[module], class_name) if class_name else sys.modules[module]
                    for name in names:
                        setattr(owner, name, fatal(getattr(owner, name)))
            work(*opened)
            os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, _KILLED)
    return process.exitcode == _KILLED
