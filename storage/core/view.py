"""The way from an owner's view to the whole store, for the little work that must take other owners into account."""

from collections.abc import Mapping

from turnlog.backends import Backend


class View(Backend):
    """What the rest of the core knows of a `ScopedBackend`."""

    inner: Backend
    scope: Mapping[str, str]


def scope_of(backend: Backend) -> Mapping[str, str]:
    """The labels that every session of this backend has. There are none unless it is scoped."""
    return backend.scope if isinstance(backend, View) else {}


def unscoped(backend: Backend) -> Backend:
    """The backend with all the store's sessions."""
    return backend.inner if isinstance(backend, View) else backend
