"""Random sound logs, and the faults that users report, put at random places in them."""

import copy

from tests.format.repairs.logs import Event, Log, text

NO_RESULT = "(no result)"


def generate(random, session_id):
    log = Log(random.choice([0, 0, 1, 2, 3, 4, 4]), session_id)
    log.groups, log.pruned = [], set()
    turns = random.randint(2, 5)
    forked_after = random.choice([None, random.randrange(1, turns)])
    for turn in range(1, turns + 1):
        _turn(random, log)
        if random.random() < 0.35:
            ends = [place for place in range(1, len(log.surface) + 1) if _is_whole(log.surface, place)]
            log.compact(log.surface[: random.choice(ends)], f"summary{turn}")
        if turn == forked_after:
            log.end_inherited_part()
    return log


def _is_whole(surface, end):
    """Compaction never parts a call from its result."""
    return end == len(surface) or surface[end].type != "tool/result"


def _turn(random, log):
    question = f"q{log.turn + 1}"
    log.queue(question), log.start_turn(), log.claim()
    steps = random.randint(1, 3)
    for step in range(1, steps + 1):
        log.start_step()
        name = f"{log.turn}.{step}"
        if step == 1:
            asked = log.user(question)
            log.add("session/title", {"title": "t", "messageSeqs": [asked], "source": {"kind": "fallback"}})
            log.user(f"hint{name}", log.plugin("acme") | {"form": "notice", "summary": "s"})
            log.request()
        for number in range(1, random.choice([1, 1, 3])):
            log.retry(number, f"retry{name}")
        answer = log.answer(f"a{name}", *(f"c{name}.{n}" for n in range(random.randint(1, 3) if step < steps else 0)))
        calls = [log.call(block) for block in answer.calls]
        results = [log.result(call, f"r{name}.{index}") for index, call in enumerate(calls)]
        if calls and random.random() < 0.3:
            log.pruned.add(answer)
            results.append(log.prune(results[0], f"short{name}"))
        if calls:
            log.groups.append((answer, calls, results))
        log.end_step()
    log.end_turn()


def _pick(random, events):
    return [random.choice(events)] if events else []


def _take_group(random, log):
    """A step's answer, calls and results, which no other fault has had."""
    return [log.groups.pop(random.randrange(len(log.groups)))] if log.groups else []


def _rename_calls(log, group, call_id):
    answer, calls, results = group
    for record in answer.records:
        for holder in (record, record.get("chunk", {}).get("block", {})):
            holder.update({"id": call_id} if "id" in holder else {})
    for block, call in zip(answer.calls, calls, strict=True):
        block["id"] = call.data["callId"] = call_id
    for result in results:
        result.message["source"]["callId"] = log.body(result)["toolCallId"] = call_id


def empty_call_id(random, log):
    for group in _take_group(random, log):
        _rename_calls(log, group, "")


def repeated_call_id(random, log):
    for group in _take_group(random, log):
        _rename_calls(log, group, "call_0")
        for result in group[2] if random.random() < 0.5 else ():
            result.cites = result.cites if result.replaces else None


def unanswered_call(random, log):
    for answer, calls, results in _take_group(random, log):
        if answer not in log.pruned:
            log.events.remove(results[-1])
            log.lost_results.add(log.body(results[-1])["content"][0]["text"])
            if random.random() < 0.5:
                log.events.remove(calls[-1])


def unstarted_call(random, log):
    for _, calls, results in _take_group(random, log):
        log.events.remove(calls[0])
        results[0].cites = None


def damaged_arguments(random, log):
    for answer, calls, _ in _take_group(random, log):
        holder = random.choice([answer.calls[0], calls[0].data])
        holder["arguments"] = holder["arguments"].replace("é", "\ufffd\ufffd")


def bare_string(random, log):
    for _, _, results in _take_group(random, log):
        log.body(results[0])["content"] = log.body(results[0])["content"][0]["text"]


def missing_id(random, log):
    for event in _pick(random, log.of_type("user/message", "assistant/message", "agent/inbox/spliced")):
        for message in event.data.get("inserted", [event.message]):
            message.pop("id", None)


def unclosed_turn(random, log):
    for end in _pick(random, log.of_type("turn/end")[:-1]):
        place = log.events.index(end)
        has_step_end = log.events[place - 1].type == "step/end"
        del log.events[place - (has_step_end and random.random() < 0.5) : place + 1]


def unclosed_step(random, log):
    for end in _pick(random, log.of_type("step/end")):
        log.events.remove(end)


def early_message(random, log):
    first = log.of_type("user/message")[0]
    before = random.choice([log.of_type("turn/start")[0], log.of_type("step/start")[0]])
    if log.events.index(before) < log.events.index(first):
        log.events.remove(first)
        log.insert(before, first)


def wrong_chunk_citation(random, log):
    for answer in _pick(random, log.of_type("assistant/message") if log.version < 2 else []):
        cites = answer.cites or []
        answer.cites = random.choice([None, cites[:1] or None, [log.events[0], *cites]])


def missing_stream(random, log):
    for answer in _pick(random, log.of_type("assistant/message")):
        answer.data.pop("stream", None)


def source_shape(random, log):
    for hint in _pick(random, [each for each in log.of_type("user/message") if "form" in each.data["source"]]):
        hint.data["source"] = {"kind": "plugin", "plugin": "acme", "form": "notice"}


def broken_retries(random, log):
    for number, event in enumerate(log.of_type("llm/retry", "llm/retry-started")):
        event.data |= {"retry": 1, "retryId": f"retry{number // 2}"}


def late_dispatch(random, log):
    for end in _pick(random, log.of_type("turn/end")):
        place = log.events.index(end) + 1
        pair = log.dispatch("root", "root:1")
        del log.events[-2:]
        log.events[place:place] = pair


def unknown_type(random, log):
    log.insert(random.choice(log.events), Event("acme/note", {"text": text("unseen")}))


def unended_compaction(random, log):
    for end in _pick(random, log.of_type("compaction/end")):
        log.events.remove(end)


LOGICAL = [
    *(empty_call_id, repeated_call_id, unanswered_call, unstarted_call, damaged_arguments, bare_string, missing_id),
    *(unclosed_turn, unclosed_step, early_message, wrong_chunk_citation, missing_stream, source_shape, broken_retries),
    *(late_dispatch, unknown_type, unended_compaction),
]


def seq_of(row):
    return row.get("seq", row.get("seq0"))


def repeated_batch(random, rows):
    end = random.randrange(2, len(rows) + 1)
    rows[end:end] = copy.deepcopy(rows[max(1, end - random.randint(1, 6)) : end])


def dead_branch(random, rows):
    """A second process takes the session for crashed and closes it, while the first goes on."""
    place = random.randrange(2, len(rows))
    closers = [("step/end", {"turn": 1, "step": 1}), ("turn/end", {"turn": 1, "reason": {"kind": "interrupted"}})]
    closers = [*closers, ("session/end-seed", {})][random.randrange(3) :]
    start = seq_of(rows[place])
    rows[place:place] = [
        {"type": kind, "seq": seq, "time": 7, "data": data} for seq, (kind, data) in enumerate(closers, start)
    ]


def spoil(random, log):
    """The log's rows, with several faults."""
    log.lost_results = set()
    for fault in random.choices(LOGICAL, k=random.randint(2, 7)):
        fault(random, log)
    rows = log.rows()
    for fault in (dead_branch, dead_branch, repeated_batch):
        if random.random() < 0.3:
            fault(random, rows)
    return rows


_DISTURBED = ("tool/", "compaction/", "session/title", "llm/retry")


def _drop(random, log, event):
    if event not in log.span_ends:  # Otherwise the log could not be written down.
        log.events.remove(event)


def _repeat(random, log, event):
    twin = copy.copy(event)
    twin.data = copy.deepcopy(event.data, {id(each): each for each in log.events})
    if event.type == "tool/result" and random.random() < 0.5:
        log.body(twin)["content"] = text(f"again{len(log.events)}")
    log.events.insert(log.events.index(event) + random.choice([1, 1, 2, 5, 12]), twin)


def _move(random, log, event):
    log.has_other_spans |= event in log.span_ends
    place = log.events.index(event)
    log.events.remove(event)
    log.events.insert(max(0, place + random.choice([-6, -2, -1, 1, 2, 4, 9, 25])), event)
    if "step" in event.data and not event.replaces and random.random() < 0.5:
        before = log.events[: log.events.index(event)]
        event.data |= next((each.data for each in reversed(before) if each.type == "step/start"), {})


def _edit(random, log, event):
    if event.type == "tool/result":
        holder, key = random.choice([(event.message["source"], "callId"), (log.body(event), "toolCallId")])
        holder[key] = random.choice(["", "edited"])
    elif random.random() < 0.4:
        del event.data[random.choice(list(event.data))]
    else:
        event.data[random.choice(list(event.data))] = random.choice(["", "edited", 9])


def _drop_block(random, log, event):
    for answer, _, _ in _pick(random, log.groups):
        del answer.message["content"][random.randint(1, 3) :]


def disturb(random, log):
    """Drop, repeat, move and edit calls, results and bookkeeping rows. Seqs stay dense, as a plugin leaves them."""
    log.span_ends = {each.replaces[end] for each in log.events if each.replaces for end in (0, -1)}
    log.has_other_spans = False
    for _ in range(random.randint(1, 4)):
        event = random.choice([each for each in log.events if each.type.startswith(_DISTURBED)] or [None])
        if event and event.data:
            random.choice([_drop, _drop, _repeat, _repeat, _move, _move, _edit, _edit, _drop_block])(random, log, event)


def conversation(messages, lost_results=()):
    """What the model is told, apart from ids: each result stands with the arguments of the call that it answers."""
    told, asked = [], {}
    for message in messages:
        calls = {block["id"]: block["arguments"] for block in message["content"] if block["type"] == "tool-call"}
        asked |= calls
        said = "".join(block.get("text", "") for block in message["content"])
        if message.get("isError") or said in lost_results:
            said = NO_RESULT
        told.append((message["role"], said, list(calls.values()), asked.pop(message.get("toolCallId"), None)))
    return told
