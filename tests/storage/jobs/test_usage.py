"""Counting tokens."""

import asyncio
import random
import time
from collections import Counter
from datetime import date

import pytest

import turnlog
from tests.support.logs import plant, turns
from turnlog.adapters.openai_agents import TurnlogSession

COUNTS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens", "reasoningTokens")


def tokens(count, **more):
    return {"inputTokens": count, "outputTokens": 1, **more}


def answer(store, session_id, usage, model="m", provider=None, **header):
    with store.create(session_id, exist_ok=True, **header) as writer, writer.turn() as turn:
        turn.user("Hello")
        turn.assistant("Good day.", usage=usage, model=model, provider=provider)


def inputs(store, *arguments, by="session", **options):
    table = turnlog.usage(store, *arguments, by=by, **options)
    assert table.ok, table.failures
    return {row[by]: row["inputTokens"] for row in table}


def test_rows_have_the_keys_and_the_counts_under_the_logs_names(any_store):
    answer(any_store, "a", tokens(10, cacheReadTokens=5, reasoningTokens=1), cwd="/p", labels={"user": "7"})
    answer(any_store, "a", None)
    answer(any_store, "b", tokens(100, cacheWriteTokens=2), model="other")
    table = turnlog.usage(any_store, by=["label:user", "project", "session", "model", "day"])
    assert [list(row.values()) for row in table] == [
        ["7", "/p", "a", "m", date.today().isoformat(), 2, 1, 10, 1, 5, 0, 1],
        [None, None, "b", "other", date.today().isoformat(), 1, 0, 100, 1, 0, 2, 0],
    ]
    assert table.total == dict(zip(("answers", "answersWithoutUsage", *COUNTS), (3, 1, 110, 2, 5, 2, 1), strict=True))
    assert inputs(any_store, where=turnlog.Filter(labels={"user": "7"})) == {"a": 10}
    with pytest.raises(turnlog.ConfigError, match="not by 'week'"):
        turnlog.usage(any_store, by=["week"])


def test_what_is_inherited_counts_where_it_was_given_or_else_in_the_oldest_fork(store):
    answer(store, "parent", tokens(1))
    answer(store, "helper", tokens(1000), parent_session="parent", origin="subagent", delegation_depth=1)
    for name, count in (("older", 10), ("fork", 100)):
        time.sleep(0.002)
        store.fork("parent", child_id=name)
        answer(store, name, tokens(count))
    assert inputs(store) == {"parent": 1, "helper": 1000, "older": 10, "fork": 100}
    assert (inputs(store, ["parent"]), inputs(store, ["fork"])) == ({"parent": 1, "helper": 1000}, {"fork": 100})
    store.delete("parent")
    assert inputs(store) == {"older": 11, "fork": 100}


def test_a_named_fork_counts_the_answers_that_its_parent_lacks(store, tmp_path):
    answer(store, "s", tokens(1))
    with turnlog.open(tmp_path / "laptop.db") as laptop:
        turnlog.copy(store, laptop)
        answer(store, "s", tokens(10))
        answer(laptop, "s", tokens(100))
        turnlog.copy(laptop, store, keep_both=True)
    [side] = {info.id for info in store.list()} - {"s"}
    assert inputs(store) == inputs(store, ["s"]) | inputs(store, [side]) == {"s": 11, side: 100}


def test_an_attempt_counts_if_it_has_a_usage(store):
    with store.create("s") as writer:
        with writer.turn(model="m") as turn:
            turn.user("Hello")
            turn.assistant("Good day.", usage=tokens(1))
            with pytest.raises(TimeoutError), turn.stream() as stream:
                stream.finish(usage=tokens(10))
                raise TimeoutError
        writer.compact("A greeting.")
    assert inputs(store, by="model") == {"m": 11}


def test_a_session_that_cannot_be_read_is_named_and_not_counted(store):
    answer(store, "sound", tokens(1))
    plant(store, "damaged", 4, turns(1)[2:])
    table = turnlog.usage(store)
    assert ([each.id for each in table.failures], table.ok, table.total["answers"]) == (["damaged"], False, 1)


@pytest.mark.parametrize("usage", [{"inputTokens": "1", "outputTokens": 1}, {"outputTokens": 1}, [], tokens(-1)])
def test_a_malformed_usage_counts_as_none(store, usage):
    events = turns(1)
    events[4]["data"]["usage"] = usage
    plant(store, "s", 4, events)
    assert turnlog.usage(store).total["answersWithoutUsage"] == 1


def test_every_recorded_log_gives_the_sum_of_its_own_events(corpus):
    for case in (path for path in (corpus / "recorded").iterdir() if path.is_dir()):
        with turnlog.open(case) as store:
            table, expected = turnlog.usage(store), Counter()
            for session in (
                store.read(info.id) for info in store.list() if info.id not in {each.id for each in table.failures}
            ):
                for event in session.events[session.seed_length :]:
                    chunks = [record.get("chunk", {}) for record in event.data.get("stream", ())]
                    usages = [each["usage"] for each in (*chunks, event.data) if "usage" in each]
                    expected.update(usages[-1] if usages else {})
        assert [table.total[name] for name in COUNTS] == [expected[name] for name in COUNTS], case.name


@pytest.mark.parametrize("seed", range(12))
def test_a_store_has_the_sum_of_the_answers_that_were_given(tmp_path, seed):
    chance, given, has = random.Random(seed), [], {}  # For each session, the numbers of the answers in its log.
    store, laptop = turnlog.open(tmp_path / "store"), turnlog.open(tmp_path / "laptop.db")

    def give():
        given.append(tokens(chance.randrange(3), cacheReadTokens=chance.randrange(2)))  # Many are alike.
        time.sleep(0.001)
        return given[-1]

    for number in range(4):
        version = chance.randrange(5)
        usage = tokens(number) if version < 2 else None  # From v2 on, a usage needs a stream that agrees with it.
        events = [event | {"time": 1000 * number + seq} for seq, event in enumerate(turns(2, version=version))]
        for event in events:
            if usage and event["type"] == "assistant/message":
                event["data"]["usage"] = usage
        plant(store, f"old{number}", version, events)
        given += [usage] * 2
        has[f"old{number}"] = {len(given) - 2, len(given) - 1}
    for step in range(30):
        chosen, new = chance.choice(sorted(has)), f"s{step}"
        match chance.choice(["answer", "answer", "fork", "fork", "subagent", "upgrade", "delete", "diverge"]):
            case "answer":
                answer(store, chosen, give())
                has[chosen].add(len(given) - 1)
            case "fork":
                store.fork(chosen, child_id=new)
                has[new] = set(has[chosen])
            case "subagent":
                answer(store, new, give(), parent_session=chosen, origin="subagent", delegation_depth=1)
                has[new] = {len(given) - 1}
            case "upgrade":
                store.upgrade(chosen)
            case "delete" if len(has) > 3 and not store.subagents(chosen):
                store.delete(chosen)
                del has[chosen]
            case "diverge" if not store.subagents(chosen):
                store.upgrade(chosen)
                assert turnlog.copy(store, laptop, [chosen]).ok
                answer(store, chosen, give())
                answer(laptop, chosen, give())
                assert turnlog.copy(laptop, store, [chosen], keep_both=True)[chosen].status == "forked"
                [kept] = {info.id for info in store.list()} - has.keys()
                has[kept], has[chosen] = has[chosen] | {len(given) - 1}, has[chosen] | {len(given) - 2}
                laptop.delete(chosen)

    kept = [given[number] for number in set().union(*has.values())]
    expected = {name: sum((usage or {}).get(name, 0) for usage in kept) for name in COUNTS}
    expected |= {"answers": len(kept), "answersWithoutUsage": kept.count(None)}
    with store, laptop, turnlog.open(tmp_path / "copy.db") as copy:
        assert turnlog.copy(store, copy, upgrade=True).ok
        assert turnlog.usage(store).total == turnlog.usage(copy).total == expected


def test_a_claude_answer_counts_once_however_many_entries_and_forks_have_it(store):
    pytest.importorskip("claude_agent_sdk")
    from turnlog.adapters.claude import TurnlogSessionStore

    def entry(uuid, output, answer_id="msg_1", **more):
        usage = {"input_tokens": 10, "output_tokens": output, "cache_read_input_tokens": 5}
        message = {"id": answer_id, "model": "claude", "content": [{"type": "text", "text": "Hi"}], "usage": usage}
        return {"type": "assistant", "uuid": uuid, "message": message, **more}

    async def write():
        transcripts = TurnlogSessionStore(store)
        first = [entry("a", 1), entry("b", 7), entry("c", 0, "msg_2", isApiErrorMessage=True)]
        await transcripts.append({"project_key": "p", "session_id": "one"}, first)
        await transcripts.append({"project_key": "p", "session_id": "two"}, [*first, entry("d", 100, "msg_3")])

    asyncio.run(write())
    [row] = turnlog.usage(store)
    assert list(row.values()) == ["claude", 2, 0, 20, 107, 10, 0, 0]


def test_items_without_counts_are_answers_without_usage(store):
    call = {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    items = [{"type": "reasoning", "summary": []}, call, output, {"role": "assistant", "content": "Done."}]
    asyncio.run(TurnlogSession(store, "s").add_items(items))
    total = turnlog.usage(store).total
    assert (total["answers"], total["answersWithoutUsage"]) == (2, 2)


def test_the_stored_form_of_a_runs_counts_never_changes(store):
    row = (
        b'{"type":"openai-agents/items","seq":0,"time":1000,"data":{"items":[{"role":"assistant","content":"Hi."}],'
        b'"usage":[{"inputTokens":7,"outputTokens":2,"cacheReadTokens":3,"reasoningTokens":1,"totalTokens":12}]}}\n'
    )
    plant(store, "s", 4, row)
    assert [list(each.values()) for each in turnlog.usage(store)] == [["unknown", 1, 0, 7, 2, 3, 0, 1]]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdks_runner_gives_counts_also_across_an_approval(tmp_path, is_streamed):
    agents = pytest.importorskip("agents")
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    agents.set_tracing_disabled(True)

    @agents.function_tool(needs_approval=True)
    def remove() -> str:
        return "removed"

    def step(item, count):
        return ModelStep(output=[item], usage=agents.Usage(requests=1, input_tokens=count, output_tokens=1))

    async def run(given):
        if not is_streamed:
            return await agents.Runner.run(agent, given, session=TurnlogSession(store, "s"))
        result = agents.Runner.run_streamed(agent, given, session=TurnlogSession(store, "s"))
        async for _ in result.stream_events():
            pass
        return result

    async def main():
        await run("Hello")
        saved = (await run("Remove it.")).to_state().to_json()
        state = await agents.RunState.from_json(agent, saved)
        state.approve(state.get_interruptions()[0])
        await run(state)

    steps = [assistant_message("Hi."), function_call("remove", {}, call_id="c"), assistant_message("Done.")]
    agent = agents.Agent("a", model=ScriptedModel(list(map(step, steps, (1, 10, 100)))), tools=[remove])
    with turnlog.open(tmp_path / "agents.db") as store:
        asyncio.run(main())
        total = turnlog.usage(store).total
    assert (total["answers"], total["answersWithoutUsage"], total["inputTokens"]) == (3, 0, 111)


def test_the_cost_is_the_list_price_of_each_answer_and_an_unknown_model_has_none(store):
    prices = pytest.importorskip("genai_prices")
    usage = {"inputTokens": 150_000, "outputTokens": 1000, "cacheReadTokens": 20_000, "cacheWriteTokens": 4000}
    for _ in range(2):  # Together they would reach a dearer tier.
        answer(store, "known", usage, model="claude-sonnet-4-5", provider="openai")
    answer(store, "unknown", usage, model="home-made")
    used = prices.Usage(input_tokens=174_000, output_tokens=1000, cache_read_tokens=20_000, cache_write_tokens=4000)
    each = float(prices.calc_price(used, "claude-sonnet-4-5").total_price)
    table = turnlog.usage(store, cost=True)
    assert [(row["cost"], row["answersUnpriced"]) for row in table] == [(pytest.approx(2 * each), 0), (None, 1)]
    assert table.total["cost"] == pytest.approx(2 * each) and each > 0
