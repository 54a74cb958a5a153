"""A text is planted at random places of whole logs. It must be found, and then be gone, with all else as it was."""

import json
import random

import pytest

import turnlog
from tests.support import harness
from tests.support.logs import EXAMPLES, ids, stored
from tests.support.secrets import MARKER, holders, raw_bytes
from turnlog.backends import Change, inspect_header

TEXTS = ["sk-live-4f9XqT7bZ2", 'pa"ss\\wörd/7\N{KEY}x', "Zq7#"]
# Members that hold free text. The test knows these places, and the walker must not need to.
FREE_TEXT = {"text", "title", "description", "system", "message", "summary", "content", "output", "command"}


def strings_in(value):
    """Each `(holder, key)` with free text."""
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(member, dict | list):
            yield from strings_in(member)
        elif (
            isinstance(member, str) and key in FREE_TEXT and value.get("type") not in ("text-delta", "reasoning-delta")
        ):
            yield value, key


def tokens_in(rows):
    """For each streamed text, each `(holder, key)` of its tokens."""
    tokens, block = [], None
    for row in rows:
        data = row["data"] if isinstance(row["data"], dict) else {}
        records = [
            {"type": row["type"], "index": data.get("index"), "texts": data.get("texts")},
            data,
            *data.get("stream", ()),
        ]
        for record in (each.get("chunk", each) for each in records):
            kind = str(record.get("type")) if isinstance(record, dict) else ""
            if kind.endswith(("block-end", "finish", "step/end", "/message", "/attempt", "retry")) or (
                kind.startswith(("text-", "reasoning-")) and record.get("index") != block
            ):
                yield from [tokens] if tokens else []
                tokens, block = [], record.get("index")
            if kind in ("text-chunks", "reasoning-chunks"):
                tokens += [(record["texts"], index) for index in range(len(record["texts"]))]
            elif kind in ("text-delta", "reasoning-delta"):
                tokens.append((record, "text"))


def planted(log, text, rng):
    """The log with the text, and its rows as they must be after `redact`."""
    header, *lines = log.splitlines(keepends=True)
    with_text, expected = [json.loads(line) for line in lines], [json.loads(line) for line in lines]
    # Equal strings get the same change, since the rules want some copies of a text to agree.
    places = list(zip(strings_in(with_text), strings_in(expected), strict=True))
    olds = sorted({holder[key] for (holder, key), _ in places})
    for old in rng.sample(olds, min(len(olds), 2)):
        at, spelling = rng.randint(0, len(old)), text
        for _ in range(rng.randrange(3)):
            spelling = json.dumps(spelling, ensure_ascii=rng.random() < 0.5)[1:-1]
        at = 0 if "\\" in old else at
        for (holder, key), (expected_holder, _) in places:
            if holder[key] == old:
                holder[key], expected_holder[key] = (old[:at] + each + old[at:] for each in (spelling, MARKER))
    streams = list(zip(tokens_in(with_text), tokens_in(expected), strict=True))
    for tokens, expected_tokens in rng.sample(streams, min(len(streams), 1)):
        first = rng.randrange(len(tokens))
        run = tokens[first : first + rng.randint(2, 4)]
        cuts = [0, *sorted(rng.sample(range(1, len(text)), len(run) - 1)), len(text)]
        for number, (holder, key) in enumerate(run):
            holder[key] = text[cuts[number] : cuts[number + 1]]
            expected_holder, _ = expected_tokens[first + number]
            expected_holder[key] = "" if number else MARKER
    rows = [json.dumps(row, ensure_ascii=rng.random() < 0.5, separators=(",", ":")) for row in with_text]
    if rng.random() < 0.5 and text.isascii():
        rows = [row.replace(text, "".join(f"\\u{ord(each):04X}" for each in text)) for row in rows]
    return header, "".join(f"{row}\n" for row in rows).encode(errors="backslashreplace"), expected


def unsigned(value):
    """Reasoning that changes loses its signature, which another test looks at."""
    if isinstance(value, dict):
        return {key: unsigned(each) for key, each in value.items() if key not in ("replayState", "signature")}
    return [unsigned(each) for each in value] if isinstance(value, list) else value


def check(source, store, seed):
    """Returns how many sessions took part. One that the planting has made unsound does not."""
    rng, expected = random.Random(seed), {}
    text = rng.choice(TEXTS)
    for info in source.list():
        header, rows, expected[info.id] = planted(stored(source, info.id), text, rng)
        with store._backend.claim(info.id, creating=inspect_header(header).header) as claim:
            claim.commit(Change(expected=None, live=claim.stage(header, [rows]), fork=None, notes=b""))
    unsound = {each.id for each in turnlog.verify(store) if each.status == "refused"}
    for session_id in unsound:
        with store._backend.claim(session_id) as claim:
            claim.delete()
    having = [each for each in ids(store) if MARKER in str(expected[each])]
    verdicts = {each.id: each.status for each in turnlog.verify(store)}
    assert holders(store, text) == having
    report = turnlog.redact(store, [text])
    assert [each.id for each in report if each.status == "redacted"] == having and report.ok, report.failures
    spellings = [text.encode(), json.dumps(text)[1:-1].encode(), json.dumps(text, ensure_ascii=False)[1:-1].encode()]
    assert not holders(store, text) and not any(each in data for data in raw_bytes(store) for each in spellings)
    for session_id in ids(store):
        rows = [json.loads(line) for line in stored(store, session_id).splitlines()[1:]]
        assert unsigned(rows) == unsigned(expected[session_id])
    assert {each.id: each.status for each in turnlog.verify(store)} == verdicts
    return len(having)


@pytest.mark.parametrize("seed", range(6))
def test_in_made_logs(store, seed):
    with turnlog.open(EXAMPLES) as source:
        assert check(source, store, seed) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["recorded", "upstream"])
def test_in_real_logs(corpus, tmp_path, kind):
    cases, count = sorted(path for path in (corpus / kind).iterdir() if path.is_dir()), 0
    for number, case in enumerate(cases):
        location = f"zstd://{tmp_path}/{number}" if number % 3 else tmp_path / f"{number}.db"
        with turnlog.open(case) as source, turnlog.open(location) as store:
            if turnlog.verify(source).totals.keys() <= {"ok", "needs-repair"}:
                count += check(source, store, case.name)
    assert count >= len(cases) * 0.8


@harness.needs_harness
@pytest.mark.slow
@pytest.mark.parametrize("case", ["v0-tools-plain", "v3-tools-zstd", "v4-compaction-zstd", "rc7-tools-zstd"])
def test_the_harness_continues_a_real_log(corpus, tmp_path, case):
    root = tmp_path / "sessions"
    with turnlog.open(corpus / "recorded" / case) as source, turnlog.open(f"zstd://{root}") as store:
        assert check(source, store, case)
        session_id = next(info.id for info in store.list() if not info.header.parent_session)
        store.move(session_id, tmp_path)  # The harness needs the project to exist.
        assert harness.resume(root, session_id, "And now?")["messages"] and turnlog.verify(store, [session_id]).ok


@harness.needs_harness
@pytest.mark.slow
def test_the_harness_continues_its_own_session_without_the_text(tmp_path):
    root, text = tmp_path / "sessions", TEXTS[0]
    with harness.sdk(root, cwd=tmp_path, replies=[f"So your key is {text}."]) as (client, _):
        client.run(f"My key is {text}")
    with turnlog.open(root) as store:
        [session_id] = holders(store, text)
        assert turnlog.redact(store, text).ok and not any(text.encode() in data for data in raw_bytes(store))
    sent = json.dumps(harness.resume(root, session_id, "And now?"))
    assert text[:8] not in sent and f"My key is {MARKER}" in sent and f"So your key is {MARKER}." in sent
