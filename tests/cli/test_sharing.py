"""A conversation as a document to share, and one that goes on: `show --format md` and `show --follow`."""

import os
import pty
import random
import re
import select
import shutil
import signal
import tty

import pytest
from markdown_it import MarkdownIt

import turnlog
from tests.cli.running import EXAMPLES, PATIENCE, eventually, run, started
from turnlog.cli.markdown import document

# With GitHub's tables and strikethrough.
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = [
    *("```", "````", "~~~", "``` js", "`", "<script>", "</pre>", "<!--", "<http://a.test>", "&amp;", "&#60;"),
    *("# ", "## User", "---", "===", "***", "- ", "+ ", "1. ", "2) ", "> ", "    ", "|a|b|", "|-|-|", ":-:|-"),
    *("[a](b)", "![a](b)", "[a]: b", "*a*", "_a_", "~~a~~", "\\", "\\<b>", "word", "汤"),
    *("\n", "\n", "\n", "\n\n", "\r\n", "\r", "\x1b[2J", "\t", " "),
]


def message(role, *content, **more):
    return {"role": role, "source": {"kind": "user", "model": "m"}, "content": list(content), "time": 0, **more}


def parsed(lines):
    return PARSER.parse("\n".join(lines) + "\n")


def shown_text(tokens):
    parts = [part for token in tokens for part in token.children or [token]]
    return "".join(part.content for part in parts if part.type in ("text", "fence"))


def bare(text):
    """Without space and fences, and with control characters as they are printed."""
    return re.sub(r"\s|`", "", text.replace("\r\n", "\n").replace("\r", "\\r").replace("\x1b", "\\x1b"))


def test_an_answer_with_nothing_to_show_has_no_heading():
    hidden = message("assistant", {"type": "reasoning", "text": ""})
    assert list(document("Tea", [hidden])) == ["# Tea"]
    assert list(document("Tea", [hidden | {"incomplete": True}]))[2::2] == [
        "## Assistant (m)",
        "*The answer is incomplete.*",
    ]


@pytest.mark.parametrize("seed", range(4))
def test_text_from_a_log_stays_text(seed):
    chance = random.Random(seed)
    for _ in range(100):
        text = (
            "x" + "".join(chance.choices(MARKUP, k=chance.randrange(12)))
            if seed % 2
            else "".join(chance.choices(MARKUP, k=9))
        )
        block, call = {"type": "text", "text": text}, {"type": "tool-call", "id": "c", "name": text, "arguments": text}
        answer = message("assistant", block | {"type": "reasoning"}, block, call, source={"model": text})
        image = {"type": "image", "attachment": {"name": text}}
        messages = [
            message("user", block, image),
            answer,
            message("tool", block, toolCallId="c"),
            message("user", "End"),
        ]
        tokens = parsed(document(text, messages))

        kinds = [token.type for token in tokens]
        blocks = {kind.removesuffix("_open").removesuffix("_close") for kind in kinds}
        assert blocks <= {"heading", "paragraph", "inline", "fence", "blockquote"}, text
        assert (kinds.count("heading_open"), tokens[-2].content) == (5, "End"), text
        assert kinds.count("blockquote_open") <= 1, text
        inline = {part.type for token in tokens for part in token.children or ()}
        assert inline <= {"text", "hardbreak", "em_open", "em_close"}, text
        assert all(token.info == "" for token in tokens if token.type == "fence"), text
        if not re.search(r"(?m)^ {0,3}```", text):  # An opening fence's language is left out.
            said = parsed(document("", [message("user", block)]))[6:]
            assert bare(shown_text(said)) == bare(text) and "em_open" not in str(said), text


def test_an_answers_code_stays_code():
    text = "Run:\n```sh\nls *\n```\n  then 2. *stop*"
    tokens = parsed(document("T", [message("assistant", text)]))
    assert [token.content for token in tokens if token.type == "fence"] == ["ls *\n"]
    assert shown_text(tokens[-3:]) == "\xa0\xa0then 2. *stop*"


@pytest.mark.slow
def test_a_document_has_the_transcript_and_a_prompt_only_if_asked(tmp_path):
    with turnlog.open(tmp_path / "s.db") as store, store.create("s") as writer:
        with writer.turn(system="Be brief.", model="m") as turn:
            turn.user("Rain?")
            turn.tool_result(turn.tool_call("weather", {}), "Wet")
            turn.assistant([{"type": "text", "text": "Yes.", "native": {"openai": {"cipher": "not for display"}}}])
        writer.compact("So far")
        with pytest.raises(TimeoutError), writer.turn() as turn:
            turn.user("Snow?")
            with turn.stream() as stream:
                stream.text("No, it")
                raise TimeoutError

    def shared(*options):
        return re.sub(", 2.* UTC", "", run("show", tmp_path / "s.db", "s", "--format", "md", *options).stdout)

    # The heading is the title that `ls` shows, which quotes no replaced message.
    last = "## User\n\nSnow?\n\n## Assistant\n\nNo, it\n\n*The answer is incomplete.*\n"
    assert shared() == (
        "# Snow?\n\n## User\n\nRain?\n\n## Assistant (m)\n\nCalls weather:\n\n```\n{}\n```\n\n"
        f"## Result of weather\n\n```\nWet\n```\n\n## Assistant (m)\n\nYes.\n\n{last}"
    )
    assert shared("--last", "1") == f"# Snow?\n\n{last}"
    assert shared("--system", "--brief").startswith("# Snow?\n\n## System\n\nBe brief.\n\n## User")
    text = run("show", tmp_path / "s.db", "s").stdout
    assert "assistant (unknown), incomplete\n    No, it\n" in text and "not for display" not in text
    for options in (["--format", "md", "--json"], ["--follow", "--json"], ["s", "t", "--follow"]):
        run("show", tmp_path / "s.db", "s", *options, status=2)


@pytest.mark.parametrize("name", ["chat.md", "chat.HTML"])
def test_copy_to_the_name_of_a_document_points_to_show(tmp_path, name):
    with turnlog.open(EXAMPLES) as source:
        with pytest.raises(turnlog.ConfigError, match="show ID --format md"):
            turnlog.copy(source, turnlog.open(tmp_path / name))
        assert os.listdir(tmp_path) == []
        (tmp_path / name).mkdir()  # A folder of that name is a store like any other.
        assert turnlog.copy(source, turnlog.open(tmp_path / name), ["units-v1"]).ok


class Reader:
    """What a running command has printed."""

    def __init__(self, descriptor):
        self.descriptor, self.data = descriptor, b""

    def until(self, ending):
        while not self.data.endswith(ending.encode()):
            assert select.select([self.descriptor], [], [], PATIENCE)[0], self.data
            chunk = os.read(self.descriptor, 4096)
            assert chunk, self.data
            self.data += chunk
        return self.data.decode()


@pytest.mark.slow
def test_follow_prints_each_word_once_and_as_it_comes(location):
    with turnlog.open(location) as store, store.create("s") as writer:
        turn = writer.turn(model="m").__enter__()
        turn.user("Rain?")
        stream = turn.stream(live=True).__enter__()
        stream.text("It")
        eventually(lambda: len(store.transcript("s")) == 2)
        with started("show", location, "s", "--follow", "--last", "1") as process:
            printed = Reader(process.stdout.fileno())
            printed.until("#3 user\n    Rain?\n\n#4 assistant (m), as it arrives\n    It")
            stream.text(" rains\x1b.\r")
            printed.until("    It rains\\x1b.")
            stream.text("\n== turn 9 ==")
            printed.until("    It rains\\x1b.\n    == turn 9 ==")
            stream.tool_call("weather", {}, id="c")
            stream.__exit__(None, None, None)
            printed.until("    == turn 9 ==\n    [call weather (c)]\n        {}\n\n#7 the answer is complete\n")
            turn.tool_result("c", "Wet")
            with turn.stream(live=True) as stream:
                stream.text("Half")
                printed.until("result of weather (c)\n    Wet\n\n#10 assistant (m), as it arrives\n    Half")
                stream.finish("Another")
            printed.until("    Half\n\n#13 assistant (m)\n    Another\n")
            turn.stream(live=True).__enter__().text("Lost")
            printed.until("Lost")
            turn.__exit__(None, None, None)
            text = printed.until("    Lost\n\n#14 the answer broke off\n\n#16 end of turn: completed\n")
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 130 and b"Traceback" not in process.stderr.read()
    assert text.count("rains") == 1 and "\x1b" not in text


@pytest.mark.slow
def test_follow_wraps_an_answer_on_a_terminal_as_show_does(tmp_path):
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    with turnlog.open(tmp_path / "s.db") as store, store.create("s") as writer, writer.turn() as turn:
        turn.user("Rain?")
        with started("show", tmp_path / "s.db", "s", "-f", stdout=terminal, variables={"COLUMNS": "20"}):
            printed = Reader(screen)
            printed.until("Rain?\n")
            with turn.stream(live=True) as stream:
                stream.text("It rains in Os")
                printed.until("\n    It rains in Os")
                stream.text("looo today")
                printed.until("Os\r\x1b[K    It rains in\n    Oslooo today")
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
def test_follow_goes_on_when_an_old_log_is_continued(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "sessions")
    with started("show", tmp_path / "sessions", "units-v1", "--follow") as process:
        printed = Reader(process.stdout.fileno())
        before = printed.until("end of turn: completed\n")
        with turnlog.open(tmp_path / "sessions") as store, store.resume("units-v1") as writer, writer.turn() as turn:
            turn.user("And pints?")
            assert printed.until("And pints?\n").removeprefix(before).count("user") == 1
