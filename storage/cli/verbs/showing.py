"""The verbs that print one session: `show` and `cat`."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import click
import msgspec

from turnlog import Event, Session, Store
from turnlog.cli import markdown, options, output, terminal
from turnlog.cli.following import followed
from turnlog.cli.reporting import for_each
from turnlog.cli.transcript import Excerpt, transcript
from turnlog.conversation import messages_in
from turnlog.conversation.transcript import is_from_person, newest_in_transcript

# Only headings begin at the margin, so no text of a log can choose a colour.
_COLOURS = {
    re.compile(r"== "): "magenta",
    re.compile(r"#\d+ user"): "green",
    re.compile(r"#\d+ assistant"): "cyan",
    re.compile(r"#\d+ error from"): "red",
    re.compile(r"#\d+ "): "yellow",
}


@click.command()
@options.store_to_read
@click.option("--last", type=click.IntRange(1), metavar="N", help="Only the last N turns.")
@click.option("--brief", is_flag=True, help="Fold tool output and reasoning into one line each.")
@click.option("-f", "--follow", is_flag=True, help="Go on as the session does, until Ctrl-C.")
@click.option("--format", "form", type=click.Choice(["text", "md"]), default="text", help="md is Markdown to share.")
@click.option("--system", is_flag=True, help="In Markdown, add the system prompt and the input of programs.")
@options.event_types
@options.as_json
def show(
    store: Store,
    ids: Sequence[str] | None,
    last: int | None,
    brief: bool,
    follow: bool,
    form: str,
    system: bool,
    as_json: bool,
) -> bool:
    """Print a session as a transcript.

    Messages that a compaction replaced are still there. With --json, it prints the header and the messages that the
    model sees now. A log file or an export zip needs no ID.

    \b
    Examples:
      turnlog show 3f2a --last 3 --brief
      turnlog show 3f2a --last 1 --follow
      turnlog show sessions.db session-1234 --format md > chat.md
    """
    ids = ids or [options.main_session(store)]
    if follow + as_json + (form == "md") > 1:
        raise click.UsageError("Give only one of --follow, --json and --format md.")
    if follow and len(ids) > 1:
        raise click.UsageError(f"--follow takes one ID, and {ids[1]!r} is a second.")

    def show_one(session_id: str) -> None:
        gap = [] if session_id == ids[0] else [""]
        if as_json:
            output.objects([_as_object(store, session_id, last)])
        elif form == "md":
            messages = _messages_to_share(store, session_id, last, system)
            title = store.summary(session_id).title or session_id
            output.prepared_lines(chain(gap, markdown.document(title, messages, brief=brief)))
        elif follow:
            _print_as_they_come(followed(store, _excerpt(store, session_id, last), brief=brief))
        else:
            _print_transcript(chain(gap, transcript(_excerpt(store, session_id, last), brief=brief)))

    return for_each(ids, show_one)


def _excerpt(store: Store, session_id: str, last: int | None) -> Excerpt:
    if last is not None:
        return _last_turns(store, session_id, last)
    it = store.read(session_id)
    return Excerpt(it.header, it.seed_length, it.events, it.stored_version, it.location, it.torn_tail)


def _last_turns(store: Store, session_id: str, count: int) -> Excerpt:
    """Read backwards from the end. In an adapter's session, which has no turns, each message of the user begins one."""
    cursor, info = store.cursor(session_id), store.stat(session_id)
    events: list[Event] = []
    for event in cursor.earlier():
        events.append(event)
        is_item = event.surface_op is None and any(each["role"] == "user" for each in messages_in(event))
        count -= event.type == "turn/start" or is_item
        if count == 0:
            break
    return Excerpt(
        cursor.header, cursor.seed_length, events[::-1], info.stored_version, info.location, cursor.torn_tail
    )


def _messages_to_share(store: Store, session_id: str, turns: int | None, with_prompts: bool) -> list[Any]:
    """The transcript, back to the start or as far as that many messages of the user."""
    events = store.cursor(session_id).earlier() if turns else reversed(store.read(session_id).events)
    messages, questions = [], 0
    for message in newest_in_transcript(events, with_prompts=with_prompts):
        messages.append(message)
        questions += is_from_person(message)
        if questions == turns:
            break
    return messages[::-1]


def _as_object(store: Store, session_id: str, last: int | None) -> dict[str, Any]:
    session: Session | Excerpt
    if last is None:
        session = store.read(session_id)
        messages = session.messages()
    else:
        session = _last_turns(store, session_id, last)
        wanted = [message.get("id") for event in session.events for message in messages_in(event)]
        messages = [each for each in store.messages(session.header.id, last=len(wanted)) if each["id"] in wanted]
    return {
        "id": session.header.id,
        "header": session.header.to_dict(),
        "stored_version": session.stored_version,
        "seed_length": session.seed_length,
        "torn_tail": msgspec.to_builtins(session.torn_tail),
        "messages": messages,
    }


def _print_transcript(lines: Iterable[str]) -> None:
    if not sys.stdout.isatty():
        output.lines(lines)
        return
    safe = (output.escaped(line, keep_tabs=True) for line in lines)
    terminal.page(_styled(safe, terminal.width() or 80) if terminal.has_colour() else safe)


def _print_as_they_come(lines: Iterable[str]) -> None:
    def rows(line: str) -> list[str]:
        safe = output.escaped(line.removesuffix("\r"), keep_tabs=True)  # The LF after it may be still to come.
        return list(_styled([safe], terminal.width() or 80)) if terminal.has_colour() else [safe]

    with suppress(BrokenPipeError):
        for text in terminal.growing((rows(line), isinstance(line, terminal.Unfinished)) for line in lines):
            print(text, end="", flush=True)


def _styled(lines: Iterable[str], room: int) -> Iterator[str]:
    for line in lines:
        colour = next((colour for heading, colour in _COLOURS.items() if heading.match(line)), None)
        for piece in terminal.wrapped(line, room):
            yield click.style(piece, fg=colour, bold=True) if colour else piece


@click.command()
@options.store_to_read
@options.event_types
def cat(store: Store, ids: Sequence[str] | None) -> bool:
    """Print one session as a v4 log in JSON Lines.

    The log is checked as it is printed, so the output is whole only if the exit status is 0. A log file or an export
    zip needs no ID.

    \b
    Example:
      turnlog cat sessions.db session-1234 | jq -r .type
    """
    if ids and len(ids) > 1:
        raise click.UsageError(f"cat takes one ID, and {ids[1]!r} is a second.")
    cursor = store.cursor(ids[0] if ids else options.main_session(store), 0)
    _print_log(chain([cursor.header.to_line()], (event.line for event in cursor.read())))
    if torn_tail := cursor.torn_tail:
        output.say(f"turnlog: a torn tail of {torn_tail.size} bytes was left out")
    return True


def _print_log(log: Iterable[bytes]) -> None:
    if sys.stdout.isatty():
        sys.stdout.writelines(output.escaped_json(line.decode().removesuffix("\n")) + "\n" for line in log)
    else:
        # Under PYTHONUNBUFFERED, `sys.stdout.buffer` makes a system call a line, and may write only part of one.
        with suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as buffered:
            buffered.writelines(log)
