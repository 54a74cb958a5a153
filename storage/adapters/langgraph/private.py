"""All that the adapter uses of LangGraph's beta and private names. They may change in any release."""

from importlib.metadata import version

from turnlog import ConfigError

try:
    from langgraph.checkpoint.base import DeltaChannelHistory, TranscriptConflictError
    from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
    from langgraph.checkpoint.serde.types import _Transcript as Transcript
    from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
    from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
    from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
except ModuleNotFoundError:
    raise
except ImportError as error:
    raise ConfigError(
        f"TurnlogSaver does not work with langgraph-checkpoint {version('langgraph-checkpoint')}: {error}",
        hint="Upgrade turnlog, or install langgraph-checkpoint 4.4.2",
    ) from error

__all__ = [
    "DELTA_COUNTERS",
    "DeltaChannelHistory",
    "DeltaSnapshot",
    "Transcript",
    "TranscriptConflictError",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
]

# The member of a checkpoint's metadata whose keys are the delta channels that have no snapshot in it.
DELTA_COUNTERS = "counters_since_delta_snapshot"
