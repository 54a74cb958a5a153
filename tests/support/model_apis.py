"""The Chat Completions, Messages and Responses APIs on loopback. They refuse what `model_rules` does."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.model_rules import (
    BadRequest,
    Signatures,
    anthropic_history,
    chat_history,
    check_anthropic,
    check_openai,
    check_responses,
    vendor_of,
)
from tests.support.scripted_model import Reply


@dataclass(frozen=True)
class Stopped(Reply):
    """A reply that ends at the token limit, is a refusal, or pauses in a search that the server runs."""

    reason: str = "max_tokens"  # Or "refusal" or "pause_turn".


class ModelApis(ThreadingHTTPServer):
    """`with ModelApis(replies) as server:` gives the replies in order, through any API, and keeps the requests.

    An answer has what a server of the requested model would add, such as signed reasoning.
    """

    def __init__(self, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = (Reply(reply) if isinstance(reply, str) else reply for reply in replies)
        self.requests = []
        self.signatures = Signatures()
        self.may_go_on = threading.Event()  # A streamed completion stalls before the word STALL until this is set.

    def respond(self, api, request):
        """The answer of "completions", "messages" or "responses". Raises `BadRequest`."""
        check, answer = _APIS[api]
        model = request["model"]
        check(request.get("input") or request["messages"] if api != "messages" else request, model, self.signatures)
        self.requests.append(request)
        return answer(request, next(self.replies), len(self.requests), self.signatures) | {"model": f"{model}-2026"}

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
        self.may_go_on.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        api = self.path.rpartition("/")[2]
        try:
            answer = self.server.respond(api, request)
        except BadRequest as error:
            self._send(400, json.dumps({"error": {"type": "invalid_request_error", "message": str(error)}}))
            return
        if not request.get("stream"):
            self._send(200, json.dumps(answer))
        elif api == "completions":
            lines = [f"data: {json.dumps(chunk)}\n\n" for chunk in _completion_chunks(answer)]
            start, word, rest = ("".join(lines) + "data: [DONE]\n\n").partition("STALL")
            self._send(200, start, "text/event-stream")
            if word and self.server.may_go_on.wait(60):
                with suppress(ConnectionError):
                    self.wfile.write((word + rest).encode())
        else:
            events = _message_events(answer) if api == "messages" else _response_events(answer)
            lines = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
            self._send(200, "".join(lines), "text/event-stream")

    def _send(self, status, body, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


def _arguments(value):
    return value if isinstance(value, str) else json.dumps(value)


def _completion(request, reply, number, signatures):
    model, thought, reason = request["model"], f"Thought {number}.", getattr(reply, "reason", None)
    vendor = vendor_of(model)
    message = {"role": "assistant", "content": reply.text or None, "refusal": None}
    calls = []
    for index, (name, arguments) in enumerate(reply.calls):
        # Some servers count from 0 in every answer, and some give all calls one id.
        call_id = {"kimi": f"functions.{name}:{index}", "mistral": f"{number:08}{index}", "llama": "call"}.get(vendor)
        function = {"name": name, "arguments": _arguments(arguments)}
        calls.append({"id": call_id or f"call_{index}", "type": "function", "function": function})
    if calls:
        message["tool_calls"] = calls
    if reason == "refusal" and vendor == "gpt":
        message |= {"content": None, "refusal": reply.text}
    if vendor in ("claude", "glm") or model.startswith(("deepseek", "kimi")):
        message["reasoning_content"] = thought
    if vendor == "claude":
        signature = signatures.sign(model, thought, chat_history(request["messages"]))
        message["thinking_blocks"] = [{"type": "thinking", "thinking": thought, "signature": signature}]
    elif vendor == "gemini" and calls:
        calls[0]["extra_content"] = {"google": {"thought_signature": signatures.sign(model, "", None)}}
    elif vendor == "minimax":
        message["reasoning_details"] = [{"type": "reasoning.text", "text": thought}]
    elif vendor == "qwen":
        message["reasoning"] = thought
    elif vendor == "mistral" and reply.text:
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
        message["content"] = [thinking, {"type": "text", "text": reply.text}]
    finish = {"max_tokens": "length", "pause_turn": "pause_turn"}.get(reason, "tool_calls" if calls else "stop")
    choice = {"index": 0, "message": message, "finish_reason": finish}
    usage = {"prompt_tokens": 30, "completion_tokens": 5, "total_tokens": 35}
    usage["prompt_tokens_details"] = {"cached_tokens": 20}
    return {"id": f"c{number}", "object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}


def _completion_chunks(answer):
    [choice] = answer["choices"]
    others = {key: value for key, value in choice["message"].items() if key not in ("content", "tool_calls")}
    deltas = [others, *({"content": word} for word in _words(choice["message"]["content"] or ""))]
    deltas += [
        {"tool_calls": [call | {"index": at}]} for at, call in enumerate(choice["message"].get("tool_calls", ()))
    ]
    common = answer | {"object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        yield common | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield common | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield common | {"choices": [], "usage": answer["usage"]}


def _message(request, reply, number, signatures):
    thought, reason = f"Thought {number}.", getattr(reply, "reason", None)
    signature = signatures.sign(request["model"], thought, anthropic_history(request))
    blocks = [block for message in request["messages"] for block in message["content"]]
    searches = {block["id"] for block in blocks if block["type"] == "server_tool_use"}
    searches -= {block.get("tool_use_id") for block in blocks}
    content = [{"type": "thinking", "thinking": thought, "signature": signature}]
    content += [{"type": "web_search_tool_result", "tool_use_id": each, "content": []} for each in sorted(searches)]
    content += [{"type": "text", "text": reply.text}] if reply.text else []
    if reason == "pause_turn":
        content.append({"type": "server_tool_use", "id": f"srvtoolu_{number}", "name": "web_search", "input": {}})
    for index, (name, arguments) in enumerate(reply.calls):
        value = {} if isinstance(arguments, str) else arguments
        content.append({"type": "tool_use", "id": f"toolu_{number}_{index}", "name": name, "input": value})
    return {
        "id": f"m{number}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": reason or ("tool_use" if reply.calls else "end_turn"),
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


def _response(request, reply, number, signatures):
    thought, reason = f"Thought {number}.", getattr(reply, "reason", None)
    summary, encrypted = [{"type": "summary_text", "text": thought}], signatures.sign(request["model"], thought, None)
    output = [{"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": encrypted}]
    if reply.text:
        text = {"type": "output_text", "text": reply.text, "annotations": []}
        part = {"type": "refusal", "refusal": reply.text} if reason == "refusal" else text
        output.append({"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"})
        output[-1]["content"] = [part]
    for index, (name, arguments) in enumerate(reply.calls):
        ids = {"id": f"fc_{number}_{index}", "call_id": f"call_{number}_{index}"}
        output.append({"type": "function_call", **ids, "name": name, "arguments": _arguments(arguments)})
    usage = {"input_tokens": 30, "output_tokens": 5, "total_tokens": 35, "input_tokens_details": {"cached_tokens": 20}}
    response = {"id": f"resp_{number}", "object": "response", "status": "completed", "output": output, "usage": usage}
    cut_off = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return response | cut_off if reason == "max_tokens" else response


def _response_events(answer):
    yield {"type": "response.created", "response": answer | {"status": "in_progress", "output": []}}
    for part in (part for item in answer["output"] for part in item.get("content", ())):
        yield from ({"type": "response.output_text.delta", "delta": word} for word in _words(part.get("text", "")))
    yield {"type": f"response.{answer['status']}", "response": answer}


_APIS = {
    "completions": (check_openai, _completion),
    "messages": (check_anthropic, _message),
    "responses": (check_responses, _response),
}


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)
