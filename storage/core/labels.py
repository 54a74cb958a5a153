"""What a label may be. Labels are text that a service keeps beside a log, to find the session by."""

from collections.abc import Mapping

from turnlog.backends import Backend
from turnlog.backends.contract import Labels
from turnlog.format.errors import BackendError, InvalidEventError
from turnlog.format.jsontext import quote

TITLE = "title"  # The label that gives a session its title.
MAX_KEY_CHARACTERS = 128
MAX_VALUE_CHARACTERS = 1024
MAX_LABELS = 64


def check_labels(changes: Mapping[str, str | None]) -> None:
    """Refuse labels that not every backend could store. A value of None removes its label."""
    if not isinstance(changes, Mapping):
        raise InvalidEventError(f"labels are a mapping of text to text, not {quote(changes)}")
    if len(changes) > MAX_LABELS:
        raise InvalidEventError(f"{len(changes)} labels are more than the limit of {MAX_LABELS} in one call")
    for key, value in changes.items():
        if not _is_storable(key, MAX_KEY_CHARACTERS) or not key:
            raise InvalidEventError(
                f"a label's key is text of 1 to {MAX_KEY_CHARACTERS} characters without NUL, not {quote(key)}"
            )
        if value is not None and not _is_storable(value, MAX_VALUE_CHARACTERS):
            raise InvalidEventError(
                f"the label {quote(key)} takes text of up to {MAX_VALUE_CHARACTERS} characters without NUL, "
                f"not {quote(value)}"
            )


def check_within_scope(changes: Mapping[str, str | None], scope: Mapping[str, str]) -> None:
    """Refuse to give one of a scope's labels another value, or to remove it."""
    for key, value in scope.items():
        if changes.get(key, value) != value:
            raise InvalidEventError(f"this store is scoped by the label {quote(key)}, and cannot change it")


def narrowed_scope(scope: Mapping[str, str], labels: Mapping[str, str]) -> dict[str, str]:
    """A scope with these labels added. A missing value, as from a failed lookup, must not give everyone's sessions."""
    check_labels(labels)
    if not labels or None in labels.values():
        raise InvalidEventError(f"a scope is one or more labels, each with a value, not {quote(dict(labels))}")
    check_within_scope(labels, scope)
    return {**scope, **labels}


def require_labels(backend: Backend) -> Labels:
    """The backend's ability to keep labels, or a `BackendError` if it has none."""
    if backend.labels is None:
        raise BackendError("this backend cannot keep labels")
    return backend.labels


def _is_storable(text: object, limit: int) -> bool:
    if not isinstance(text, str) or len(text) > limit:
        return False
    return not any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text)
