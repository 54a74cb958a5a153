"""Adding our rows to the text of the harness's patch file, and taking them out again.

The file is a YAML list that belongs to the user, with comments and tags of the harness's own. So it is edited as text:
our rows are one marked block, and every other line stays as it is.
"""

import json
import re
from pathlib import Path
from typing import Any

import turnlog
from turnlog.home import PATCH_MARK, replace_file

PLUGIN = Path(__file__).with_name("plugin.mjs")
# The rows of the harness's own provider: in `sdk-minimal`, and in the other profiles.
STOCK_PROVIDERS = ("sessions", "session-persistence-jsonl")

_START = "./turnlog/start.mjs"  # From the patch file, so that a home can be moved.
_BEGIN = PATCH_MARK
_END = "# End of turnlog's rows."
_SET_ASIDE = "# Set aside by `turnlog connect`: "
_BYTE_ORDER_MARK = "\ufeff"

_BLOCK = re.compile(rf"(?:\r?\n)?^ *{re.escape(_BEGIN)}.*?{re.escape(_END)}(\r?\n|\Z)", re.DOTALL | re.MULTILINE)
# A line that is not blank, a comment or the marker that starts a document.
_CONTENT = re.compile(r"^(?P<indent> *)(?!---[ \t]*(?:#|\r?$))(?P<text>[^\s#][^\r\n]*)", re.MULTILINE)
_EMPTY_LIST = re.compile(r"\[\s*\]\s*(?:#.*)?")
_DOCUMENT_MARKER = re.compile(r"^(?:---|\.\.\.)(?!\S)", re.MULTILINE)


def read(file: Path) -> str:
    """The text of a patch file, with its own line endings. It is empty if there is no file."""
    try:
        return file.read_bytes().decode()
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise turnlog.ConfigError(f"{file} is not UTF-8", hint="Save it as UTF-8") from None


def write(file: Path, text: str) -> None:
    """Replace a patch file, or remove it if the text is empty. A link to it stays a link."""
    if text or file.is_symlink():
        replace_file(file.resolve(), text, keep_mode=True)
    else:
        file.unlink()


def rows(python: str) -> list[dict[str, Any]]:
    """The rows that make the harness keep its sessions through our plugin, which is to run this Python."""
    plugin = {"id": "turnlog", "name": _START, "config": {"plugin": str(PLUGIN), "python": python}}
    # It flushes before each step, so that a turn fails if its events cannot be stored. `sdk-minimal` lacks it.
    flushing = {"id": "turnlog-checkpoint-policy", "name": "@deepseek-ai/dsh-session-checkpoint-policy"}
    return [
        *({"id": stock, "disabled": True} for stock in (*STOCK_PROVIDERS, "session-checkpoint-policy")),
        # Without this, the harness would run and store nothing if our plugin failed to start.
        {"id": "agent-loop", "inject": ["turnlog"]},
        # Without this, the SDK's server could refuse a prompt for want of an agent before it said why the start failed.
        {"id": "sdk-app-startup", "inject": ["turnlog"]},
        {"insert": [plugin, flushing]},
    ]


def has_our_rows(text: str) -> bool:
    """Whether the text has the marked block."""
    return _BLOCK.search(text.removeprefix(_BYTE_ORDER_MARK)) is not None


def paths_in(text: str) -> tuple[str, str, str]:
    """What our block names: the module that the harness loads, the plugin, and its Python. Each may be empty."""
    found = _BLOCK.search(text.removeprefix(_BYTE_ORDER_MARK))
    pairs = re.findall(r'"(name|plugin|python)": ("(?:[^"\\]|\\.)*")', found[0] if found else "")
    paths = {key: json.loads(value) for key, value in reversed(pairs)}
    # Version 0.2.0 named the plugin itself.
    return paths.get("name", ""), paths.get("plugin", paths.get("name", "")), paths.get("python", "")


def has_row(text: str, row_id: str) -> bool:
    """Whether a row outside our block has this id."""
    pattern = rf"""^[^#\n]*\bid["']?:\s*["']?{re.escape(row_id)}(?![\w-])"""
    return re.search(pattern, without_our_rows(text), re.MULTILINE) is not None


def with_our_rows(text: str, python: str) -> str:
    """The text with our block, in place of any that it had. Raises `ConfigError` unless it is one YAML list."""
    mark, text = _split_mark(without_our_rows(text))
    newline = "\r\n" if "\r\n" in text else "\n"
    content = list(_CONTENT.finditer(text))

    def block(template: str) -> str:
        lines = [_BEGIN, *(template.format(json.dumps(row)) for row in rows(python)), _END]
        return (newline if text else "") + "".join(line + newline for line in lines)

    if not content:
        return mark + text + block("- {}")
    first = content[0]
    if not _DOCUMENT_MARKER.search(text, first.start()):
        if len(content) == 1 and _EMPTY_LIST.fullmatch(first["text"]):
            return mark + text[: first.start()] + _SET_ASIDE + text[first.start() :] + block("- {}")
        if first["text"].startswith("["):
            # At the start of a list in brackets, we need not know whether its last row has a comma after it.
            inside = first.start("text") + 1
            return mark + text[:inside] + block("  {},") + text[inside:]
        if first["text"].split()[0] == "-":
            return mark + text + block(first["indent"] + "- {}")
    raise turnlog.ConfigError("it is not one YAML list, so no rows can be added to it")


def without_our_rows(text: str) -> str:
    """The text as it was before our block was added, with whatever the user has changed since."""
    mark, text = _split_mark(text)
    if found := _BLOCK.search(text):
        before, after = text[: found.start()], text[found.end() :]
        # The line break before the block was ours. It stays only if the user's later rows now need it.
        needs_break = before and after and not before.endswith(("\n", "["))
        text = before + (found[1] if needs_break else "") + after
    if _CONTENT.search(text):
        return mark + re.sub(rf"{re.escape(_SET_ASIDE)}.*\n?", "", text)
    return mark + text.replace(_SET_ASIDE, "")


def _split_mark(text: str) -> tuple[str, str]:
    return (_BYTE_ORDER_MARK, text[1:]) if text.startswith(_BYTE_ORDER_MARK) else ("", text)
