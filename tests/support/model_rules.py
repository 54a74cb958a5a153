"""What the three APIs and each family of models refuse, as their docs and their users' reports describe it."""

import base64
import json
import re

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
THINKING = ("thinking", "redacted_thinking")
# The members that a vendor's server gives with an answer. Every other server refuses them.
OWN_MEMBERS = {
    "claude": {"reasoning_content", "thinking_blocks"},
    "deepseek": {"reasoning_content"},
    "glm": {"reasoning_content"},
    "gpt": {"annotations", "refusal"},
    "kimi": {"reasoning_content"},
    "minimax": {"reasoning_details"},
    "qwen": {"reasoning"},
}


class BadRequest(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise BadRequest(rule)


def vendor_of(model):
    return re.match("[a-z]*", model.rpartition("/")[2])[0]


def _signs_history(model):
    return vendor_of(model) == "claude" and not re.search(r"claude-\w+-4", model)


class Signatures:
    """The signatures that a server has given, each with its reasoning, its vendor and the messages before it."""

    def __init__(self):
        self._given = {}

    def sign(self, model, text, history):
        signature = f"signed-{len(self._given) + 1}"
        self._given[signature] = vendor_of(model), text, history if _signs_history(model) else None
        return signature

    def check(self, model, signature, text, history=None):
        vendor, signed_text, signed_history = self._given.get(signature, (None,) * 3)
        require(vendor == vendor_of(model) and text == signed_text, "invalid signature")
        if signed_history is not None and _signs_history(model):
            require(history == signed_history, "the messages before a signature have changed")


def chat_history(messages):
    """What Claude's signature covers behind a gateway."""
    return [{key: it for key, it in message.items() if key != "thinking_blocks"} for message in messages]


def check_openai(messages, model="glm", signatures=None):
    _require_utf8(messages)
    require(messages, "messages is empty")
    vendor, awaited = vendor_of(model), set()
    members = {"role", "content", "tool_calls", "tool_call_id", *OWN_MEMBERS.get(vendor, ())}
    for index, message in enumerate(messages):
        role, content = message["role"], message.get("content")
        require(role in ("system", "developer", "user", "assistant", "tool"), "unknown role")
        require(message.keys() <= members, "unknown member")
        if role == "tool":
            require(message["tool_call_id"] in awaited, "a tool message must answer a preceding tool call")
            awaited.remove(message["tool_call_id"])
        else:
            require(not awaited, "tool calls must be followed by a tool message each")
        if "tool_calls" in message:
            calls = message["tool_calls"]
            awaited = {call["id"] for call in calls}
            require(role == "assistant" and calls and len(awaited) == len(calls), "bad list of tool calls")
            _check_chat_calls(message, model)
        require(content is not None or "tool_calls" in message, "content is missing")
        require(content != [], "content is an empty array")
        for part in content if isinstance(content, list) else ():
            if part["type"] == "image_url":
                require(role == "user", "only a user message may hold an image")
                require(re.match(r"https?://|data:image/\w+;base64,", part["image_url"]["url"]), "bad image URL")
            elif (part["type"], vendor) != ("thinking", "mistral"):
                require(part["type"] == "text" and isinstance(part["text"], str), "unknown content part")
        for block in message.get("thinking_blocks", ())[:1] if signatures else ():
            signatures.check(model, block["signature"], block["thinking"], chat_history(messages[:index]))
    require(not awaited, "tool calls must be followed by a tool message each")
    _check_chat_template([message["role"] for message in messages], vendor)


def _check_chat_calls(message, model):
    vendor, calls = vendor_of(model), message["tool_calls"]
    ids = {"mistral": "[A-Za-z0-9]{9}", "kimi": r"functions\.\w+:\d+"}.get(vendor, "(?s).{1,40}")
    for call in calls:
        require(call["type"] == "function" and re.fullmatch(ids, call["id"]), "bad tool call")
        require(NAME.fullmatch(call["function"]["name"]), "bad function name")
        require(_is_object(call["function"]["arguments"]), "arguments is not a JSON object")
        require(call.keys() <= {"id", "type", "function", "extra_content"}, "unknown member")
        require("extra_content" not in call or vendor == "gemini", "unknown member")
    if model.startswith(("deepseek", "kimi")):
        require("reasoning_content" in message, "reasoning_content must be passed back")
    if vendor == "gemini":
        require("extra_content" in calls[0], "a function call is missing its thought_signature")


def _check_chat_template(roles, vendor):
    if vendor in ("qwen", "mistral", "gemma"):
        require("system" not in roles[1:], "a system message must be at the beginning")
    if vendor == "qwen":
        require("user" in roles, "no user query found in messages")
    if vendor == "gemini" and "tool" in roles:
        require("user" in roles[: roles.index("tool")], "a call must come after a user's turn or a result")
    if vendor in ("mistral", "gemma"):
        order = "".join(role[0] for role in roles)
        require(re.fullmatch("s?u(at+|au)*a?", order.replace("tu", "?")), "roles must alternate")


def anthropic_history(request, message_index=None, block_index=0):
    """What the signature of a block at this place covers: all before it but reasoning."""
    messages = request["messages"]
    blocks = [(message["role"], block) for message in messages[:message_index] for block in message["content"]]
    if message_index is not None:
        blocks += [("assistant", block) for block in messages[message_index]["content"][:block_index]]
    return request.get("system"), [each for each in blocks if each[1]["type"] not in THINKING]


def check_anthropic(request, model="claude", signatures=None):
    """Without `signatures`, any signature passes."""
    _require_utf8(request)
    messages, awaited, used = request["messages"], set(), set()
    require(messages, "messages is empty")
    order = "".join(message["role"][0] for message in messages)
    require("s" not in order or model.startswith("claude-opus-5-5"), "role 'system' is not supported on this model")
    require(re.fullmatch("us?(aus?)*a?", order), "roles must alternate, beginning with the user")
    for index, message in enumerate(messages):
        role, blocks = message["role"], message["content"]
        require(blocks, "a message is empty")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(sorted(results) == sorted(awaited), "each tool_use needs one tool_result in the next message")
        require(all(block["type"] == "tool_result" for block in blocks[: len(results)]), "results must come first")
        awaited = set()
        for at, block in enumerate(blocks):
            if block["type"] == "tool_use":
                require(role == "assistant" and isinstance(block["input"], dict), "bad tool_use")
                require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]) and block["id"] not in used, "bad or repeated id")
                awaited.add(block["id"])
                used.add(block["id"])
            elif block["type"] == "tool_result":
                require(block.get("content") or not block.get("is_error"), "an error needs content")
                for inner in block.get("content", ()):
                    _check_anthropic_content(inner, role)
            elif block["type"] in THINKING:
                require(role == "assistant" and block is not blocks[-1], "thinking is misplaced")
                if block["type"] == "thinking" and signatures:
                    signatures.check(
                        model, block["signature"], block["thinking"], anthropic_history(request, index, at)
                    )
            elif block["type"] not in ("server_tool_use", "web_search_tool_result"):
                _check_anthropic_content(block, role)
    require(not awaited, "each tool_use needs one tool_result in the next message")
    _check_server_calls(messages)
    last = messages[-1]["content"][-1].get("text", "")
    require(messages[-1]["role"] != "assistant" or last == last.rstrip(), "a final answer ends in whitespace")


def _check_server_calls(messages):
    is_open = set()
    for message in messages:
        for block in message["content"]:
            if block["type"] == "server_tool_use":
                is_open.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                require(block["tool_use_id"] in is_open, "a server tool's result has no call")
                is_open.remove(block["tool_use_id"])
            elif message["role"] != "assistant":
                require(block["type"] == "tool_result" or not is_open, "a server tool's call has no result")


def _check_anthropic_content(block, role):
    if block["type"] == "image":
        source = block["source"]
        require(role == "user", "only a user message may hold an image")
        is_inline = source["type"] == "base64" and source["media_type"] in IMAGE_TYPES
        require(source["type"] == "url" or (is_inline and base64.b64decode(source["data"], validate=True)), "bad image")
    else:
        require(block["type"] == "text" and block.keys() <= {"type", "text", "citations"}, "unknown block")
        require(block["text"].strip(), "a text block is blank")


def check_responses(items, model="gpt", signatures=None):
    """The server's items `msg_N…` and `fc_N…` belong with its reasoning `rs_N`."""
    _require_utf8(items)
    require(items, "input is empty")
    awaited, ids = set(), [item["id"] for item in items if "id" in item]
    require(len(set(ids)) == len(ids), "an item is repeated")
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind, number = item.get("type", "message"), item.get("id", "_").split("_")[1]
        if kind == "reasoning":
            require(following.get("id", "_").split("_")[1] == number, "reasoning without its following item")
            if signatures:
                signatures.check(model, item["encrypted_content"], item["summary"][0]["text"])
        elif number:
            require(f"rs_{number}" in ids, "an item without its reasoning")
        if kind == "function_call":
            require(0 < len(item["call_id"]) <= 64 and item["call_id"] not in awaited, "bad call_id")
            require(NAME.fullmatch(item["name"]) and isinstance(item["arguments"], str), "bad function call")
            awaited.add(item["call_id"])
        elif kind == "function_call_output":
            require(item["call_id"] in awaited, "no tool call found for an output")
            awaited.remove(item["call_id"])
        elif kind != "reasoning":
            require(kind == "message" and item["content"], "unknown or empty item")
            allowed = ("output_text", "refusal") if item["role"] == "assistant" else ("input_text", "input_image")
            parts = item["content"] if isinstance(item["content"], list) else ()
            require(all(part["type"] in allowed for part in parts), "unknown content part")
    require(not awaited, "no tool output found for a call")


def _is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, TypeError):
        return False


def _require_utf8(value):
    require(not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, allow_nan=False)), "lone surrogate")
