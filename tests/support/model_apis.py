"""The Chat Completions and Messages APIs on loopback. They give scripted answers, and refuse what the real ones do.

The rules are those that the two APIs document for roles, for content, and for pairing tool calls with their results.
"""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.scripted_model import Reply

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class BadRequest(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise BadRequest(rule)


def check_openai(messages):
    _require_utf8(messages)
    require(messages, "messages is empty")
    awaited = set()
    for message in messages:
        role, content = message["role"], message.get("content")
        require(role in ("system", "developer", "user", "assistant", "tool"), "unknown role")
        require(
            message.keys() <= {"role", "content", "tool_calls", "tool_call_id", "reasoning_content"}, "unknown member"
        )
        if role == "tool":
            require(message["tool_call_id"] in awaited, "a tool message must answer a preceding tool call")
            awaited.remove(message["tool_call_id"])
        else:
            require(not awaited, "tool calls must be followed by a tool message each")
        if "tool_calls" in message:
            calls = message["tool_calls"]
            awaited = {call["id"] for call in calls}
            require(role == "assistant" and calls and len(awaited) == len(calls), "bad list of tool calls")
            for call in calls:
                require(call["type"] == "function" and 0 < len(call["id"]) <= 40, "bad tool call")
                require(NAME.fullmatch(call["function"]["name"]), "bad function name")
                require(isinstance(call["function"]["arguments"], str), "arguments is not a string")
        require(content is not None or "tool_calls" in message, "content is missing")
        require(content != [], "content is an empty array")
        for part in content if isinstance(content, list) else ():
            if part["type"] == "image_url":
                require(role == "user", "only a user message may hold an image")
                require(re.match(r"https?://|data:image/\w+;base64,", part["image_url"]["url"]), "bad image URL")
            else:
                require(part["type"] == "text" and isinstance(part["text"], str), "unknown content part")
    require(not awaited, "tool calls must be followed by a tool message each")


def check_anthropic(request, signatures=None):
    """`signatures` maps those that the server gave to their text. Without it, any signature passes."""
    _require_utf8(request)
    messages, awaited, used = request["messages"], set(), set()
    require(isinstance(request.get("system", ""), str), "system is not text")
    require(messages, "messages is empty")
    for index, message in enumerate(messages):
        role, blocks = message["role"], message["content"]
        require(role == ("user", "assistant")[index % 2], "roles must alternate, beginning with the user")
        require(blocks, "a message is empty")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(sorted(results) == sorted(awaited), "each tool_use needs one tool_result in the next message")
        require(all(block["type"] == "tool_result" for block in blocks[: len(results)]), "results must come first")
        awaited = set()
        for block in blocks:
            if block["type"] == "tool_use":
                require(role == "assistant" and isinstance(block["input"], dict), "bad tool_use")
                require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]) and block["id"] not in used, "bad or repeated id")
                awaited.add(block["id"])
                used.add(block["id"])
            elif block["type"] == "tool_result":
                require(block.get("content") or not block.get("is_error"), "an error needs content")
                for inner in block.get("content", ()):
                    _check_anthropic_content(inner, role)
            elif block["type"] in ("thinking", "redacted_thinking"):
                require(role == "assistant" and block is not blocks[-1], "thinking is misplaced")
                if block["type"] == "thinking":
                    is_signed = signatures is None or signatures.get(block["signature"]) == block["thinking"]
                    require(block["signature"] and is_signed, "invalid signature")
            else:
                _check_anthropic_content(block, role)
    require(not awaited, "each tool_use needs one tool_result in the next message")
    last = messages[-1]["content"][-1].get("text", "")
    require(messages[-1]["role"] == "user" or last == last.rstrip(), "a final answer ends in whitespace")


def _check_anthropic_content(block, role):
    if block["type"] == "image":
        source = block["source"]
        require(role == "user", "only a user message may hold an image")
        is_inline = source["type"] == "base64" and source["media_type"] in IMAGE_TYPES
        require(source["type"] == "url" or (is_inline and base64.b64decode(source["data"], validate=True)), "bad image")
    else:
        require(block["type"] == "text" and block.keys() == {"type", "text"}, "unknown block")
        require(block["text"].strip(), "a text block is blank")


def _require_utf8(value):
    require(not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, allow_nan=False)), "lone surrogate")


class ModelApis(ThreadingHTTPServer):
    """`with ModelApis(replies) as server:` gives the replies in order, through either API, and keeps the requests."""

    def __init__(self, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = (Reply(reply) if isinstance(reply, str) else reply for reply in replies)
        self.requests = []
        self.signatures = {}

    def openai(self):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="dummy", max_retries=0, http_client=http)

    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key="dummy", max_retries=0, http_client=http)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_openai = self.path.endswith("/chat/completions")
        try:
            check_openai(request["messages"]) if is_openai else check_anthropic(request, self.server.signatures)
        except BadRequest as error:
            self._send(400, json.dumps({"error": {"type": "invalid_request_error", "message": str(error)}}))
            return
        self.server.requests.append(request)
        reply, number = next(self.server.replies), len(self.server.requests)
        answer = _completion(reply, number) if is_openai else _message(reply, number, self.server.signatures)
        answer["model"] = f"{request['model']}-2026"
        if not request.get("stream"):
            self._send(200, json.dumps(answer))
        elif is_openai:
            lines = [f"data: {json.dumps(chunk)}\n\n" for chunk in _completion_chunks(answer)]
            self._send(200, "".join(lines) + "data: [DONE]\n\n", "text/event-stream")
        else:
            lines = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _message_events(answer)]
            self._send(200, "".join(lines), "text/event-stream")

    def _send(self, status, body, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


def _completion(reply, number):
    message = {"role": "assistant", "content": reply.text or None, "refusal": None}
    if reply.calls:
        message["tool_calls"] = [
            # Some servers count from 0 in every answer.
            {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for index, (name, arguments) in enumerate(reply.calls)
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}
    usage = {"prompt_tokens": 30, "completion_tokens": 5, "total_tokens": 35}
    usage["prompt_tokens_details"] = {"cached_tokens": 20}
    return {"id": f"c{number}", "object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}


def _completion_chunks(answer):
    [choice] = answer["choices"]
    deltas = [{"role": "assistant"}, *({"content": word} for word in _words(choice["message"]["content"] or ""))]
    deltas += [
        {"tool_calls": [call | {"index": at}]} for at, call in enumerate(choice["message"].get("tool_calls", ()))
    ]
    common = answer | {"object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        yield common | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield common | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield common | {"choices": [], "usage": answer["usage"]}


def _message(reply, number, signatures):
    signatures[f"signed-{number}"] = f"Thought {number}."
    content = [{"type": "thinking", "thinking": f"Thought {number}.", "signature": f"signed-{number}"}]
    content += [{"type": "text", "text": reply.text}] if reply.text else []
    for index, (name, arguments) in enumerate(reply.calls):
        content.append({"type": "tool_use", "id": f"toolu_{number}_{index}", "name": name, "input": arguments})
    return {
        "id": f"m{number}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "tool_use" if reply.calls else "end_turn",
        "usage": {"input_tokens": 10, "output_tokens": 5, "cache_read_input_tokens": 20},
    }


def _message_events(answer):
    yield {"type": "message_start", "message": answer | {"content": [], "stop_reason": None}}
    for index, block in enumerate(answer["content"]):
        if block["type"] == "text":
            start, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in _words(block["text"])]
        elif block["type"] == "tool_use":
            start, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            start, deltas = {}, []
        yield {"type": "content_block_start", "index": index, "content_block": block | start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": answer["stop_reason"]}, "usage": {"output_tokens": 5}}
    yield {"type": "message_stop"}


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)
