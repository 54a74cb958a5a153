"""What each family of models demands of a request, beyond what its API does."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple


class Family(NamedTuple):
    """Models that make the same demands. Those of one `vendor` can read each other's reasoning."""

    vendor: str
    names: str  # A pattern that is searched for in the model's name. It is empty if the model is not listed.
    call_id: str = ".{1,40}"  # The pattern of the ids that it takes from other models.
    new_call_id: str = "call_{hash:.24}"
    # How a system message after the first is sent. None is as is usual for the API.
    later_system: Literal["system", "user"] | None = None
    # Where a message of the user's is needed. Gemini answers 400 to a call that follows neither that nor a result, and
    # Qwen's chat template raises "No user query found in messages".
    needs_user: Literal["anywhere", "before a call"] | None = None
    alternates: bool = False  # The user speaks first, and only an answer follows a user's message or a tool's.
    signs_history: bool = False  # The signature of its reasoning also covers all the messages before.
    reasoning_member: str | None = None  # An answer with calls must have this member.
    stand_in_signature: str | None = None  # What it takes for a signature on a call that another model made.


PLAIN_ID = "[A-Za-z0-9_-]{1,40}"
_KIMI_IDS = r"functions\..+:\d+", "functions.{name}:{number}"

# The first match counts. A vendor's own API demands reasoning that other hosts of its models may refuse.
FAMILIES = (
    Family("claude", r"claude-([a-z]+-)?[34]\b", PLAIN_ID),
    Family("claude", r"claude-(fable|\w+-(5[-.][5-9]|[6-9])\b)", PLAIN_ID, later_system="system", signs_history=True),
    Family("claude", "claude", PLAIN_ID, signs_history=True),
    Family("qwen", "qwen|qwq", later_system="user", needs_user="anywhere"),
    Family("deepseek", "^(deepseek/)?deepseek(?!.*(distill|[/:]))", reasoning_member="reasoning_content"),
    Family("deepseek", "deepseek"),
    Family("kimi", "^(moonshot/)?kimi", *_KIMI_IDS, reasoning_member="reasoning_content"),
    Family("kimi", "kimi", *_KIMI_IDS),
    Family("mistral", "[a-z][sx]tral", "[A-Za-z0-9]{9}", "{hash:.9}", later_system="user", alternates=True),
    Family("gemini", "gemini", needs_user="before a call", stand_in_signature="skip_thought_signature_validator"),
    Family("gemma", "gemma", later_system="user", alternates=True),
    Family("gpt-oss", "gpt-oss"),
    Family("gpt", r"gpt|codex|(^|/)o\d"),
    *(Family(name, name) for name in ("glm", "grok", "llama", "minimax")),
)


@lru_cache(maxsize=256)
def family_of(model: str) -> Family:
    """A model that is not listed makes no demands, and its vendor is the first word of its name."""
    listed = (family for family in FAMILIES if re.search(family.names, model, re.IGNORECASE))
    return next(listed, Family(re.split("[^a-z]", model.lower().rpartition("/")[2])[0], ""))
