"""The errors that turnlog raises, each named for what the caller should do next."""

REPAIR_HINT = "`turnlog repair` shows what can be done"


class TurnlogError(Exception):
    """Base of every error. `reason` is the message without the session and its location."""

    def __init__(self, reason: str, *, session_id: str | None = None, location: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.session_id = session_id
        self.location = location

    @property
    def finding(self) -> str:
        """The reason without its pointer to `repair`, for where that would be no help."""
        return self.reason.removesuffix(f". {REPAIR_HINT}")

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


class BackendError(TurnlogError):
    """The disk, database or server failed."""


class about:
    """Name the session and its location in errors from code that knows neither. A class, as every append enters it."""

    def __init__(self, session_id: str | None, location: str) -> None:
        self._subject = session_id, location

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TurnlogError) and error.session_id is None and error.location is None:
            error.session_id, error.location = self._subject
