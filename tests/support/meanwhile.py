"""Making something happen at an exact point of an operation."""

from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def just_before(owner, name, action, when=lambda *arguments: True):
    """Do `action`, or raise it, before the first call of `owner.name` whose arguments `when` accepts."""
    real, pending = getattr(owner, name), [action]

    def hooked(*arguments, **keywords):
        if pending and when(*arguments):
            pending.clear()
            if isinstance(action, BaseException):
                raise action
            action()
        return real(*arguments, **keywords)

    with patch.object(owner, name, hooked):
        yield
    assert not pending, f"{name} was not called"
