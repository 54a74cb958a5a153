"""`drop_changed_signatures`, on the stored forms that `test_round_trip.py` does not redact."""

import json

import pytest

from turnlog.conversation.signatures import drop_changed_signatures

REPLAY = {"replayState": {"blocks": [{"thinkingSignature": "SIGNED"}]}}
THOUGHT = {"type": "reasoning", "text": "A secret."}
DETAILS = {"native": {"openai": {"details": [{"text": "A secret.", "signature": "SIGNED"}]}}}
ENCRYPTED = {"native": {"openai": {"details": [{"type": "reasoning.encrypted", "data": "SIGNED"}]}}}
COMPACTION = {"type": "compaction", "content": "A secret.", "signature": "SIGNED"}


@pytest.mark.parametrize(
    "data",
    [
        {"message": {"content": [{"type": "thinking", "thinking": "A secret.", "signature": "SIGNED"}]}},
        {"items": [{"type": "reasoning", "summary": [{"text": "A secret."}], "encrypted_content": "SIGNED"}]},
        {"message": {"content": [THOUGHT], "source": REPLAY}, "stream": [{"chunk": {"type": "finish", **REPLAY}}]},
        {"message": {"content": [], "source": DETAILS}},
        {"message": {"content": [THOUGHT], "source": ENCRYPTED}},
        {"message": {"content": [{"type": "reasoning", "text": "", "anthropic": COMPACTION}]}},
    ],
)
@pytest.mark.parametrize("is_changed", [False, True])
def test_only_reasoning_that_has_changed_loses_its_signature(data, is_changed):
    old = {"data": data, "other": {"text": "A password.", "signature": "not reasoning"}}
    new = json.loads(json.dumps(old).replace("secret" if is_changed else "password", "[redacted]"))
    drop_changed_signatures(old, new)
    assert ("SIGNED" in str(new)) != is_changed
    assert new["other"]["signature"] == "not reasoning"
