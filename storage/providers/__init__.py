"""A session's messages as a request to a model's API. No API's client library is needed."""

from turnlog.providers.anthropic import to_anthropic
from turnlog.providers.openai import to_openai
from turnlog.providers.responses import to_responses

__all__ = ["to_anthropic", "to_openai", "to_responses"]
