"""A whole agent harness in a page. It names no backend: turnlog.toml or TURNLOG_STORE does.

python small_harness.py say demo "wait 0"     # a turn with a tool call
python small_harness.py say demo "wait 60"    # kill this one, as hard as you like
python small_harness.py say demo "hello"      # the session goes on
python small_harness.py fork demo other       # and so does a branch of it
"""

import argparse
import os
import time

import turnlog


def model(messages):
    """Stands in for a language model. Gives its text and its tool calls."""
    last = messages[-1]
    text = last["content"][0]["text"]
    if last["role"] == "user" and text.startswith("wait "):
        return "One moment.", [{"name": "wait", "arguments": {"seconds": float(text.split()[1])}}]
    return f"I have read {len(messages)} messages. The last says: {text}", []


def wait(seconds):
    print(f"waiting {seconds:g} s", flush=True)
    time.sleep(seconds)
    return "The time is up."


def say(store, session_id, text):
    # Resuming also closes the turn that a killed process left open.
    writer = store.create(session_id, cwd=os.getcwd(), exist_ok=True)
    with writer, writer.turn(system="You are patient.", model="stand-in") as turn:
        turn.user(text)
        while True:
            answer, calls = model(store.messages(session_id))
            call_ids = turn.assistant(answer, tool_calls=calls)
            if not calls:
                return answer
            for call_id, call in zip(call_ids, calls, strict=True):
                turn.tool_result(call_id, wait(**call["arguments"]))


def fork(store, session_id, child_id):
    child = store.fork(session_id, child_id=child_id)
    return f"{child.id} inherits {child.seed_length} events from {session_id}"


if __name__ == "__main__":
    commands = {"say": say, "fork": fork}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("session")
    parser.add_argument("text", help="what to say, or the id of the fork")
    arguments = parser.parse_args()
    try:
        with turnlog.open() as store:
            print(commands[arguments.command](store, arguments.session, arguments.text))
    except turnlog.TurnlogError as error:
        raise SystemExit(str(error)) from None
