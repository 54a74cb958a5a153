"""A model server on loopback that gives scripted replies, in the Messages protocol that the official harness speaks."""

import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DEFAULT_TEXT = "Noted."


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: tuple = ()  # Pairs of a tool's name and its arguments.


class ScriptedModel(ThreadingHTTPServer):
    """`with ScriptedModel(replies) as model:` serves at `model.url` and keeps each request's body in `model.requests`.

    The replies, each a `Reply` or just its text, are given in order. After them every request gets `DEFAULT_TEXT`.
    """

    def __init__(self, replies=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = (Reply(reply) if isinstance(reply, str) else reply for reply in replies)
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if not self.path.endswith("/messages"):
            self.send_error(404)
            return
        self.server.requests.append(json.loads(body))
        reply = next(self.server.replies, Reply(DEFAULT_TEXT))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in _stream(reply, len(self.server.requests)):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *args):
        pass


def _stream(reply, number):
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", reply.text)] if reply.text else []
    for index, (name, arguments) in enumerate(reply.calls):
        start = {"type": "tool_use", "id": f"call_{number}_{index}", "name": name, "input": {}}
        blocks.append((start, "input_json_delta", "partial_json", json.dumps(arguments)))

    usage = {"input_tokens": 10, "output_tokens": 0}
    yield {"type": "message_start", "message": {"id": f"m{number}", "role": "assistant", "content": [], "usage": usage}}
    for index, (start, delta_type, key, text) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for word in re.findall(r"\s*\S+|\s+", text):
            yield {"type": "content_block_delta", "index": index, "delta": {"type": delta_type, key: word}}
        yield {"type": "content_block_stop", "index": index}
    stop_reason = "tool_use" if reply.calls else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}
