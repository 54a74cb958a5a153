"""The errors that turnlog raises, each named for what the caller should do next."""

REPAIR_HINT = "`turnlog repair` shows what can be done"


class TurnlogError(Exception):
    """The base of every error that turnlog raises.

    `finding` says what is wrong, and `hint`, if there is one, what to do about it.
    """

    def __init__(
        self, finding: str, *, hint: str | None = None, session_id: str | None = None, location: str | None = None
    ) -> None:
        super().__init__(finding)
        self.finding = finding
        self.hint = hint
        self.session_id = session_id
        self.location = location

    @property
    def reason(self) -> str:
        """The message without the session and its location: the finding, and then the hint."""
        return self.finding if self.hint is None else f"{self.finding}. {self.hint}"

    def __str__(self) -> str:
        if self.session_id is None:
            return self.reason if self.location is None else f"{self.location}: {self.reason}"
        place = "" if self.location is None else f" ({self.location})"
        return f"session {self.session_id!r}{place}: {self.reason}"


class UnsupportedFormatError(TurnlogError):
    """The data may well be sound, but this build cannot read it correctly."""


class CorruptLogError(TurnlogError):
    """The bytes are damaged, or the events break a rule of the format."""


class SessionNotFoundError(TurnlogError):
    """The store has no such session, or the session no such backup."""


class AttachmentNotFoundError(TurnlogError):
    """The store does not have the image or file that a block refers to."""


class SessionExistsError(TurnlogError):
    """The id is taken."""


class SessionLockedError(TurnlogError):
    """Another writer has the session open."""


class WriteConflictError(TurnlogError):
    """The log is not as the writer last saw it. Nothing was written."""


class InvalidEventError(TurnlogError):
    """What the caller asked to write would not be a valid log. Nothing was written."""


class ConfigError(TurnlogError):
    """The store's location or settings are wrong."""


class NoStoreConfiguredError(ConfigError):
    """No location was given, and there is no configuration to take one from."""


class BackendError(TurnlogError):
    """The disk, database or server failed."""


# The errors that are about a log's contents, and that trying again cannot help.
REFUSALS = (UnsupportedFormatError, CorruptLogError)


class error_context:
    """Add the session and its location to errors from code that knows neither.

    It is a class because every append enters it, and a generator would be slower.
    """

    def __init__(self, session_id: str | None, location: str) -> None:
        self._subject = session_id, location

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TurnlogError) and error.session_id is None and error.location is None:
            error.session_id, error.location = self._subject


def copy_of(error: TurnlogError) -> TurnlogError:
    """A copy without the traceback. A backend's own subclass may take other arguments, so no constructor is called."""
    copy = type(error).__new__(type(error), *error.args)
    vars(copy).update(vars(error))
    return copy
