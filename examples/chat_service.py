"""A small chat service: each user's chats in pages, their transcripts, streamed turns, approvals and a live tail.

    pip install fastapi uvicorn openai
    OPENAI_API_KEY=... CHAT_MODEL=... uvicorn --factory chat_service:from_environment
    curl localhost:8000/chats/trip/turns -H 'X-User: ann' --json '{"text": "Will it rain in Oslo?"}'

turnlog.toml or TURNLOG_STORE names the store. Any number of processes may serve it. The service believes the header
X-User, so put it behind a proxy that signs users in and sets that header.

A client that reconnects, to any process, gets /messages, which has the answer so far, and then /tail from the next seq.
"""

import asyncio
import hashlib
import json
import logging
import os
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Annotated

import openai
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path, Query
from fastapi.responses import JSONResponse, StreamingResponse

import turnlog
import turnlog.aio
from turnlog.providers import to_openai

COMPACT_ABOVE = 40  # Messages.
KEEP_LAST = 10
MOST_ANSWERS = 20  # In one request, so that a model which keeps calling tools is stopped.

TOOLS = {"weather": lambda city: f"It rains in {city}.", "book_trip": lambda city: f"A trip to {city} is booked."}
NEEDS_APPROVAL = {"book_trip"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DESCRIPTIONS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in TOOLS]

STATUSES = {turnlog.SessionNotFoundError: 404, turnlog.SessionLockedError: 409, turnlog.WriteConflictError: 409}

User = Annotated[str, Header(alias="X-User", min_length=1, max_length=200)]


def session_id_of(user: User, chat: Annotated[str, Path(pattern="^[a-z0-9-]{1,64}$")]):
    """All users share a store's ids. With the user in each, two users can give their chats the same name."""
    return f"{hashlib.sha256(user.encode()).hexdigest()}.{chat}"


SessionId = Annotated[str, Depends(session_id_of)]


class Agent:
    """The loop around the model. Its methods pass what the client is to get to `send`."""

    def __init__(self, store, client, model):
        self.store, self.client, self.model = store, client, model

    async def begin(self, writer, text, send):
        async with writer.turn(system="You are a travel agent.", model=self.model) as turn:
            await self.compact_if_long(writer, turn)
            await turn.user(text)
            await self.answer(turn, send)

    async def decide(self, writer, is_approved, send):
        async with writer.paused as turn:
            for call in await turn.pending_calls():
                if is_approved:
                    await run_tool(turn, call)
                else:
                    await turn.tool_result(call["id"], "The user did not approve this.", is_error=True)
            await self.answer(turn, send)

    async def answer(self, turn, send):
        for _ in range(MOST_ANSWERS):
            request = await self.for_model(await turn.messages())
            completion = self.client.chat.completions.stream(
                model=self.model, messages=request, tools=DESCRIPTIONS, stream_options={"include_usage": True}
            )
            async with turn.stream(live=True) as stream, completion as events:
                async for event in events:
                    if event.type == "content.delta":
                        await stream.text(event.delta)
                        send({"text": event.delta})
                await stream.finish(events.current_completion_snapshot)

            calls = await turn.pending_calls()
            if not calls and events.current_completion_snapshot.choices[0].finish_reason != "pause_turn":
                return
            for call in calls:
                if call["name"] not in NEEDS_APPROVAL:
                    await run_tool(turn, call)
            if waiting := await turn.pending_calls():
                await turn.pause()
                send({"awaiting_approval": waiting})
                return

    async def compact_if_long(self, writer, turn):
        messages = await turn.messages()
        if len(messages) > COMPACT_ABOVE:
            request = [*await self.for_model(messages), {"role": "user", "content": "Summarise our conversation."}]
            response = await self.client.chat.completions.create(model=self.model, messages=request)
            answer = response.choices[0]
            # Without a whole summary the model would lose the conversation, so the next turn tries again.
            if answer.finish_reason == "stop" and (summary := (answer.message.content or "").strip()):
                await writer.compact(f"So far: {summary}", keep_last=KEEP_LAST)

    async def for_model(self, messages):
        """In a thread, because images are read from the store."""
        return await asyncio.to_thread(to_openai, messages, self.store.sync.read_attachment, model=self.model)


async def run_tool(turn, call):
    try:
        result = TOOLS[call["name"]](**json.loads(call["arguments"]))
    except (KeyError, TypeError, ValueError):
        await turn.tool_result(call["id"], "There is no such tool, or it takes other arguments.", is_error=True)
    else:
        await turn.tool_result(call["id"], result)


def for_display(message):
    """Without what only a model's API is meant to read, such as signatures."""
    shown = ("type", "text", "id", "name", "arguments", "attachment")
    content = [{key: block[key] for key in shown if key in block} for block in message["content"]]
    return {key: value for key, value in message.items() if key != "source"} | {"content": content}


async def changes(events):
    """What a log's events change in its transcript. A message takes the place of the pieces that have its id."""
    async with aclosing(events):
        async for event in events:
            data = event.data
            if event.type == "plugin:turnlog/piece":
                text = "".join(delta["text"] for delta in data["stream"] if delta["type"] == "text-delta")
                yield {"seq": event.seq, "id": data["messageId"], "text": text}
            elif event.type == "turn/end":
                yield {"seq": event.seq, "end": data["reason"]["kind"]}
            elif event.surface_op == "append" and event.type != "system/message":  # A summary is not appended.
                yield {"seq": event.seq, "message": for_display(data.get("message", data))}


def json_lines(updates):
    return StreamingResponse((json.dumps(it) + "\n" async for it in updates), media_type="application/x-ndjson")


class Turns:
    """The turns that this process runs. Each is a task, so it goes on if its client's connection drops."""

    def __init__(self):
        self.tasks = {}  # By session.

    def start(self, writer, work):
        """Run `work(send)`, and then close the writer. Gives the updates that it sends."""
        queue = asyncio.Queue()

        async def run():
            try:
                async with writer:
                    await work(queue.put_nowait)
            except Exception as error:
                logging.exception("a turn has failed")
                queue.put_nowait({"error": type(error).__name__})
            finally:
                if self.tasks.get(writer.id) is task:
                    del self.tasks[writer.id]
                queue.put_nowait(None)  # Only now, so that the client's next request finds the lock free.

        async def updates():
            while update := await queue.get():
                yield update

        task = self.tasks[writer.id] = asyncio.create_task(run())
        return updates()

    async def stop(self, *session_ids):
        """Cancel these sessions' turns. What the model has said so far stays in the transcript."""
        tasks = [self.tasks[each] for each in session_ids]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def create_app(store, client, model):
    """`store` is a `turnlog.aio.AsyncStore`, which the app closes, and `client` an `openai.AsyncOpenAI`."""
    turns = Turns()

    @asynccontextmanager
    async def lifespan(app):
        async with store:
            yield
            await turns.stop(*turns.tasks)

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(turnlog.TurnlogError)
    async def report(request, error):
        # Only the class, because the message names the store.
        return JSONResponse({"detail": type(error).__name__}, STATUSES.get(type(error), 500))

    async def users_store(user: User):
        """Requests use only this store, so none can reach another user's chats or attachments."""
        return store.scoped({"user": user})

    Mine = Annotated[turnlog.aio.AsyncStore, Depends(users_store)]

    async def existing_session(mine: Mine, session_id: SessionId):
        if not await mine.exists():
            raise HTTPException(404)
        return (await mine.stat(session_id)).id

    Existing = Annotated[str, Depends(existing_session)]
    Count = Annotated[int, Query(ge=1, le=100)]

    @app.get("/chats")
    async def chats(mine: Mine, limit: Count = 20, after: str | None = None):
        if not await mine.exists():
            return []
        try:
            page = await mine.find(turnlog.Filter(subagents=False), limit=limit, after=after)
        except ValueError:
            raise HTTPException(422, "after is the cursor of a chat") from None
        return [{"chat": it.id.partition(".")[2], "title": it.title, "cursor": it.cursor} for it in page]

    @app.get("/chats/{chat}/messages")
    async def messages(mine: Mine, session_id: Existing, last: Count = 20, before: str | None = None):
        """All that the user has seen, also what a compaction has replaced for the model."""
        return [for_display(message) for message in await mine.transcript(session_id, last=last, before=before)]

    @app.post("/chats/{chat}/turns")
    async def turn(mine: Mine, session_id: SessionId, text: Annotated[str, Body(embed=True, pattern=r"\S")]):
        writer = await mine.create(session_id, exist_ok=True)
        if writer.paused:
            await writer.close()
            raise HTTPException(409, "a call awaits approval")
        return json_lines(turns.start(writer, partial(Agent(mine, client, model).begin, writer, text)))

    @app.post("/chats/{chat}/stop", status_code=204)
    async def stop(session_id: Existing):
        """Only the process that runs a turn can stop it."""
        if session_id not in turns.tasks:
            raise HTTPException(409, "no turn of this chat runs here")
        await turns.stop(session_id)

    @app.post("/chats/{chat}/approval")
    async def approval(mine: Mine, session_id: Existing, approve: Annotated[bool, Body(embed=True)]):
        writer = await mine.resume(session_id)
        if not writer.paused:
            await writer.close()
            raise HTTPException(409, "no call awaits approval")
        return json_lines(turns.start(writer, partial(Agent(mine, client, model).decide, writer, approve)))

    @app.get("/chats/{chat}/tail")
    async def tail(mine: Mine, session_id: Existing, start: Annotated[int, Query(ge=0)] = 0):
        """The changes from seq `start` on, and then each new one, whichever process writes it."""
        return json_lines(changes(mine.watch(session_id, start)))

    return app


def from_environment():
    return create_app(turnlog.aio.AsyncStore(turnlog.open()), openai.AsyncOpenAI(), os.environ["CHAT_MODEL"])
