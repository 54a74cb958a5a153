"""A store as the checkpointer of LangGraph. It needs the extra `langgraph`."""

from turnlog.adapters.langgraph.importing import import_threads
from turnlog.adapters.langgraph.saver import TurnlogSaver

__all__ = ["TurnlogSaver", "import_threads"]
