"""No single message kills a session: overflows, the caps of tools, and media that is refused."""

import itertools

import pytest

from tests.support.basics import finish
from trioagent import (
    Agent,
    AgentTool,
    Compaction,
    ContextOverflow,
    Deferred,
    File,
    Hooks,
    Image,
    MediaRefused,
    MemoryStore,
    ModelError,
    ModelReply,
    ModelSettings,
    Parallel,
    Runner,
    Sequential,
    Summary,
    Text,
    ToolContext,
    ToolReport,
    ToolResult,
    Usage,
    UserMessage,
    tool,
)
from trioagent.testing import Scenario, ScriptedModel, call, explore

HUGE = "start " + "x" * 600_000 + " end"
GOOD, BAD = Image(b"good"), Image(b"bad", "image/tiff")


def lines(request):
    """What a server is sent of each message."""
    return [
        str(each.value) if isinstance(each, ToolResult) else repr(each.parts)
        for each in request.transcript()
    ]


def media(request):
    parts = (p for each in request.messages if isinstance(each, UserMessage) for p in each.parts)
    return [part for part in parts if not isinstance(part, Text)]


class Server(ScriptedModel):
    """Takes `room` characters and no BAD image. Told to "read", it calls that tool first."""

    def __init__(self, room=50_000):
        super().__init__(self._reply)
        self.room, self.taken, self.refused, self.summaries = room, [], [], []

    def _reply(self, request):
        size = sum(map(len, lines(request))) + sum(len(part.data) for part in media(request))
        if size > self.room or BAD in media(request):
            self.refused.append(request)
            return ContextOverflow("too long") if size > self.room else MediaRefused("no TIFF")
        if request.instruction.startswith("Summarise"):
            self.summaries.append(request)
            return "the gist"
        self.taken.append(request)
        wants_to_read = getattr(request.messages[-1], "text", "") == "read"
        part = call("read") if wants_to_read else Text("ok")
        return ModelReply([part], usage=Usage(input_tokens=size // 4, output_tokens=1))


async def read():
    return HUGE


def reader(model, tools=(read,), name="a", **options):
    return Agent(name, model=model, tools=tools, **options)


async def talk(agent, store, *messages):
    """Send each message through a runner of its own, and return the session's events."""
    for message in messages:
        async with Runner(agent, store=store) as runner:
            assert (await runner.run(message, session="s")).status == "completed"
            events = (await runner.session("s")).events
    return events


def each_extends_the_last(requests):
    pairs = itertools.pairwise(map(lines, requests))
    return all(later[: len(first)] == first for first, later in pairs)


# Overflows.


async def test_a_huge_result_is_shortened_once_and_for_all(store):
    agent = reader(model := Server(), compaction=Compaction(after_messages=1000))
    events = await talk(agent, store, "read")
    refused = len(model.refused)
    await talk(agent, store, "and now?", "and then?")
    assert len(model.refused) == refused <= 3
    assert each_extends_the_last(model.taken)
    shown = model.taken[-1].messages[2].value
    assert shown.startswith("start x")
    assert shown.endswith("x end")
    assert "characters are left out" in shown
    assert [event.value for event in events if isinstance(event, ToolResult)] == [HUGE]


@pytest.mark.slow
@pytest.mark.parametrize("keep", [1, 2, 6])
@pytest.mark.parametrize("after_tokens", [5_000, 1_000_000])
async def test_a_session_goes_on_past_huge_results(keep, after_tokens):
    agent = reader(Server(), compaction=Compaction(after_tokens=after_tokens, keep=keep))
    events = await talk(agent, MemoryStore(), "hi", "read", "hi", "read", HUGE, "hi", "read")
    assert [event.value for event in events if isinstance(event, ToolResult)] == [HUGE] * 3
    assert agent.model.taken[-1].messages[-1].value.endswith("x end")


async def test_what_was_added_since_the_last_usage_counts():
    model = Server(room=10**9)
    async with Runner(reader(model, compaction=Compaction(after_tokens=5000, keep=2))) as runner:
        await runner.run("read")
    assert isinstance(model.taken[1].messages[0], Summary)


async def test_a_summary_is_made_of_whole_messages_if_its_model_takes_them():
    agent = reader(Server(room=10**9), compaction=Compaction(after_tokens=5000, keep=1))
    await talk(agent, MemoryStore(), "read", "hi")
    assert HUGE in agent.model.summaries[-1].messages[0].text


async def test_many_small_messages_are_summarised_in_pieces_and_none_is_lost():
    store = MemoryStore()
    said = [f"fact {number} " + "y" * 500 for number in range(30)]
    await talk(reader(Server()), store, *said)
    model = Server(room=4000)
    await talk(reader(model, compaction=Compaction(after_messages=1000, keep=1)), store, "so?")
    texts = [request.messages[0].text for request in model.summaries]
    assert len(texts) > 1
    texts.append(" ".join(message.text for message in model.taken[0].messages))
    assert all(sum(fact in text for text in texts) == 1 for fact in said)
    assert all("the gist" in text for text in texts[1:])


async def test_without_compaction_the_error_names_the_item_and_its_remedy_works(store):
    async with Runner(reader(model := Server()), store=store) as runner:
        words = r"overflows.*the tool read in run r, with about 600,0.*Compaction.*max_result_chars"
        with pytest.raises(ContextOverflow, match=words):
            await runner.run("read", run_id="r")
    assert len(model.refused) == 1
    async with Runner(
        reader(model, compaction=Compaction(after_tokens=9000)), store=store
    ) as runner:
        assert (await finish(runner, "r")).text == "ok"


@pytest.mark.parametrize("message", ["read", HUGE], ids=["result", "message"])
async def test_without_compaction_a_huge_item_fails_its_own_run_alone(message):
    agent, store = reader(model := Server()), MemoryStore()
    await talk(agent, store, "y" * 5000)
    for _ in range(2):
        await fail_on(agent, store, message, ContextOverflow, "600,0.*new message")
        await talk(agent, store, "and now?")
    refused = len(model.refused)
    await talk(agent, store, "and then?")
    assert len(model.refused) == refused == 4
    assert each_extends_the_last(model.taken)
    assert "".join(lines(model.taken[-1])).count("characters are left out") == 2


async def test_without_compaction_a_session_that_is_simply_full_is_not_shortened():
    agent, store = reader(model := Server()), MemoryStore()
    await talk(agent, store, *("y" * size for size in (20_000, 12_000, 8000, 4000, 3000)))
    for _ in range(2):
        await fail_on(agent, store, "z" * 4000, ContextOverflow, "or begin a new session")
    assert len(model.refused) == 2


async def test_an_overflow_with_another_cause_is_bounded_and_costs_the_history_nothing(store):
    await talk(reader(Server(10**9)), store, "read")
    agent = reader(model := Server(room=0), compaction=Compaction(after_messages=99))
    async with Runner(agent, store=store) as runner:
        with pytest.raises(ContextOverflow, match="shorter has not helped"):
            await runner.run("hi", session="s")
    assert 1 < len(model.refused) <= 9
    model.room = 10**9
    await talk(agent, store, "hi")
    assert model.taken[0].messages[2].value == HUGE


async def test_a_summary_that_never_fits_is_given_up():
    compaction = Compaction(after_messages=2, keep=1, model=Server(room=0))
    async with Runner(reader(Server(), compaction=compaction)) as runner:
        await runner.run("hi", session="s")
        with pytest.raises(ContextOverflow, match="a model with more room"):
            await runner.run("hi", session="s")
    assert len(compaction.model.refused) == 9


async def test_a_message_of_many_calls_that_is_within_the_cap_stays_whole():
    def reply(request):
        model.requests.append(request)
        if sum(map(len, lines(request))) > 50_000:
            return ContextOverflow("too long")
        return "ok" if request.step else ["y" * 5000, call("read"), *[call("other")] * 9]

    model = ScriptedModel(reply)
    model.requests = []
    await talk(reader(model, compaction=Compaction(after_messages=99)), MemoryStore(), "go")
    assert model.requests[-1].messages[1].text == "y" * 5000


async def test_huge_arguments_are_shortened_too():
    def reply(request):
        if sum(map(len, lines(request))) > 50_000:
            return ContextOverflow("too long")
        return str(request.messages[1].calls[0].args) if request.step else call("w", a=HUGE, n=1)

    agent = Agent("a", model=ScriptedModel(reply), compaction=Compaction(after_tokens=4000))
    async with Runner(agent) as runner:
        assert (await runner.run("go")).text.endswith("x end', 'n': 1}")


async def test_hooks_see_each_request_and_only_the_last_error():
    requests, errors = [], []
    hooks = Hooks(
        before_model=lambda ctx, request: requests.append((ctx.messages[-1], request.messages[-1])),
        on_model_error=lambda ctx, request, error: errors.append(error) or "Sorry",
    )
    agent = reader(Server(), compaction=Compaction(after_tokens=9000), hooks=hooks)
    async with Runner(agent, max_model_calls=2) as runner:
        assert (await runner.run("read")).text == "ok"
    assert [(a.value == HUGE, b.value == HUGE) for a, b in requests[1:]] == [
        (True, True),
        (True, False),
    ]
    async with Runner(reader(Server(), hooks=hooks)) as runner:
        assert (await runner.run("read")).text == "Sorry"
    assert list(map(type, errors)) == [ContextOverflow]


async def test_a_fallback_with_more_room_is_asked_before_anything_is_left_out():
    agent = reader(Server(), fallback=Server(10**9), compaction=Compaction(after_messages=99))
    async with Runner(agent) as runner:
        await runner.run("read")
    assert agent.fallback.taken[0].messages[-1].value == HUGE


async def test_an_outage_and_a_small_fallback_leave_nothing_out():
    down, compaction = ScriptedModel(lambda _: ModelError("down")), Compaction(after_messages=99)
    async with Runner(agent := reader(down, fallback=Server(), compaction=compaction)) as runner:
        with pytest.raises(ModelError, match=r"down.*too long"):
            await runner.run("read")
    assert len(agent.fallback.refused) == 1


async def test_what_one_agent_cannot_take_another_is_still_shown(store):
    small = reader(Server(), compaction=Compaction(after_messages=99))
    large = reader(Server(10**9), name="large")
    idle = reader(ScriptedModel(["idle"]), name="idle")
    agent = Sequential("all", [Parallel("side", [small, idle]), large])
    await talk(agent, store, "read")
    refused = len(small.model.refused)
    await talk(agent, store, "hi")
    assert len(small.model.refused) == refused
    assert all(HUGE in "".join(lines(request)) for request in large.model.taken)


async def test_checkpoints_and_forks_show_the_same(tmp_path):
    class Busy(Server):
        def _reply(self, request):
            if request.tools and request.step < 2 and request.messages[-1].run_id == "first":
                return [call("note"), call("read")] if request.step else [call("note")] * 90
            return super()._reply(request)

    model, store = Busy(), tmp_path / "runs.db"
    tools = [read, tool(lambda: "n" * 500, name="note", max_result_chars=100)]
    agent = reader(model, tools, compaction=Compaction(after_messages=50, keep=3))
    async with Runner(agent, store=store) as runner:
        await runner.run("go", session="s", run_id="first")
        refused = len(model.refused)
        for _ in range(2):
            await runner.run("hi", session="s")
        await runner.fork("s", new_id="copy")
        await runner.run("hi", session="copy")
    assert b'"stand_ins":' in store.read_bytes()
    assert len(model.refused) == refused
    assert each_extends_the_last(model.taken)


# The settings of a summary.

SETTINGS = ModelSettings(
    temperature=0.5,
    tool_choice="auto",
    extra_headers={"api-key": "secret"},
    extra_body={
        "parallel_tool_calls": False,
        "response_format": {"type": "json_object"},
        "text": {"format": {"type": "json_object"}},
        "output_config": {"format": {}, "effort": "low"},
        "provider": {"tools": "kept", "order": ["a"]},
    },
)
OWN = ModelSettings(
    temperature=0.5,
    extra_headers={"api-key": "secret"},
    extra_body={"output_config": {"effort": "low"}, "provider": {"tools": "kept", "order": ["a"]}},
)


@pytest.mark.parametrize(
    ("writer", "given", "expected"),
    [
        (None, None, OWN),
        ("same", None, OWN),
        ("other", None, ModelSettings()),
        ("other", ModelSettings(top_p=1), ModelSettings(top_p=1)),
    ],
)
async def test_the_agents_settings_go_to_its_own_model_alone(writer, given, expected):
    writer = {None: None, "same": (model := Server()), "other": Server()}[writer]
    compaction = Compaction(after_messages=2, keep=1, model=writer, settings=given)
    async with Runner(reader(model, compaction=compaction, settings=SETTINGS)) as runner:
        for _ in range(2):
            await runner.run("hi", session="s")
    [request] = (writer or model).summaries
    assert (request.settings, request.tools, request.output_schema) == (expected, (), None)


# The cap of a tool.


@pytest.mark.parametrize("value", [HUGE, {"rows": [HUGE]}], ids=["text", "json"])
async def test_a_cap_holds_for_the_model_alone(store, value):
    seen = []
    hooks = Hooks(
        after_tool=lambda ctx, call, value: seen.append(value),
        after_agent=lambda ctx, text: seen.append(ctx.messages[2].value),
    )
    capped = tool(lambda: value, name="read", max_result_chars=1000)
    agent = reader(
        model := Server(), [capped], hooks=hooks, compaction=Compaction(after_tokens=999)
    )
    events = await talk(agent, store, "read", "hi")
    assert seen == [value] * 3
    assert [event.value for event in events if isinstance(event, ToolResult)] == [value]
    assert 990 < len(model.taken[-1].messages[2].value) <= 1000
    assert (model.refused, model.summaries) == ([], [])
    assert each_extends_the_last(model.taken)


async def test_a_result_within_its_cap_is_shown_as_it_is():
    capped = tool(lambda: {"a": 1}, name="read", max_result_chars=100)
    async with Runner(reader(model := Server(), [capped])) as runner:
        await runner.run("read")
    assert model.taken[-1].messages[-1].value == {"a": 1}


async def test_a_cap_holds_for_reports_errors_answers_and_agents():
    async def emits(ctx: ToolContext):
        ctx.emit(HUGE)
        return HUGE

    async def fails():
        raise ValueError(HUGE)

    tools = [
        tool(emits, background=True, max_result_chars=400),
        tool(fails, max_result_chars=400),
        tool(lambda: Deferred(), name="defers", max_result_chars=400),
        AgentTool(Agent("child", model=ScriptedModel([HUGE])), max_result_chars=400),
    ]
    calls = [call("emits"), call("fails"), call("defers"), call("child", request="go")]
    requests = []
    model = ScriptedModel(lambda r: requests.append(r) or ("ok" if r.step else calls))
    async with Runner(reader(model, tools)) as runner:
        record = await runner.run("go")
        await finish(runner, record.id, answers={record.questions[0].id: HUGE})
    assert any(isinstance(message, ToolReport) for message in requests[-1].messages)
    assert max(map(len, lines(requests[-1])[2:])) < 600


@pytest.mark.parametrize("cap", [0, 99, 1e3, True, "1000"])
def test_a_bad_cap(cap):
    with pytest.raises(ValueError, match="max_result_chars of read must be a whole number, 100"):
        tool(read, max_result_chars=cap)


# Media.


async def fail_on(agent, store, message, kind=MediaRefused, match="image/tiff.*new message works"):
    async with Runner(agent, store=store) as runner:
        with pytest.raises(kind, match=match) as raised:
            await runner.run(message, session="s")
    return raised.value.run_id


async def test_refused_media_fails_its_own_run_alone(store):
    agent = reader(model := Server())
    await talk(agent, store, ["first", GOOD])
    await fail_on(agent, store, ["second", BAD])
    refused = len(model.refused)
    events = await talk(agent, store, "plain", ["third", GOOD])
    assert len(model.refused) == refused
    assert media(model.taken[-1]) == [GOOD, GOOD]
    assert "did not take it: an image (image/tiff)" in model.taken[-1].messages[2].text
    assert each_extends_the_last(model.taken)
    assert any(BAD in event.parts for event in events if isinstance(event, UserMessage))


async def test_a_resume_sends_the_media_again(store):
    run_id = await fail_on(reader(Server()), store, ["see", BAD])
    model = ScriptedModel(lambda request: f"{len(media(request))} image")
    async with Runner(reader(model), store=store) as runner:
        assert (await finish(runner, run_id)).text == "1 image"
        assert (
            await runner.run("again", session=(await runner.get(run_id)).session_id)
        ).text == "1 image"


@pytest.mark.parametrize(("said", "left"), [([GOOD, BAD], [GOOD]), ([BAD, GOOD, GOOD], [])])
async def test_media_that_another_model_has_taken_is_left_out(store, said, left):
    await talk(reader(ScriptedModel(["ok"])), store, *(["see", part] for part in said))
    await talk(agent := reader(model := Server()), store, "plain")
    refused = len(model.refused)
    await talk(agent, store, "again")
    assert (media(model.taken[-1]), len(model.refused)) == (left, refused)


async def test_media_that_steers_a_run_between_two_tries_is_its_own_too():
    store, model, second = MemoryStore(), Server(), Image(b"second")
    await talk(reader(ScriptedModel(["ok"])), store, ["see", BAD])

    async def instruction(ctx):
        if len(model.refused) == 1 and len(ctx.messages) == 3:
            await run.send(["and", second])
        return ""

    async with Runner(reader(model, instruction=instruction), store=store) as runner:
        async with runner.start(["see", GOOD], session="s") as run:
            await run.wait()
    assert (media(model.taken[-1]), len(model.refused)) == ([GOOD, second], 1)


async def test_pictures_that_add_up_to_too_much_make_room_for_the_new_one():
    pictures = [Image(bytes([number]) * 20_000) for number in range(4)]
    await talk(reader(model := Server()), MemoryStore(), *(["see", each] for each in pictures))
    assert list(map(media, model.taken)) == [
        pictures[:1],
        pictures[:2],
        pictures[2:3],
        pictures[2:],
    ]
    assert len(model.refused) == 1


async def test_a_refusal_with_another_cause_costs_no_media(store):
    await talk(agent := reader(Server()), store, ["see", GOOD])
    broken = reader(ScriptedModel([MediaRefused("bad temperature")]))
    await fail_on(broken, store, "plain", match="did not help.*bad temperature")
    await talk(agent, store, "plain")
    assert media(agent.model.taken[-1]) == [GOOD]


@pytest.mark.parametrize("compaction", [None, Compaction(after_messages=99)])
async def test_a_file_that_is_too_large(store, compaction):
    agent = reader(Server(), compaction=compaction)
    file = File(b"%" * 100_000, name="big.pdf")
    await fail_on(agent, store, ["see", file], ContextOverflow, r"no room.*'big\.pdf'")
    await talk(agent, store, "plain")
    assert "big.pdf" in agent.model.taken[-1].messages[0].text


async def test_media_that_a_hook_has_answered_for_is_not_sent_again(store):
    agent = reader(Server(), hooks=Hooks(on_model_error=lambda *_: "Sorry"))
    await talk(agent, store, ["see", BAD], ["see", GOOD])
    assert (len(agent.model.refused), media(agent.model.taken[-1])) == (1, [GOOD])


# Races.


@pytest.mark.slow
@pytest.mark.parametrize("is_parallel", [False, True])
def test_races_around_a_huge_result(is_parallel):
    def reply(request):
        if sum(map(len, lines(request))) > 2000:
            return ContextOverflow("too long")
        return call("read") if request.tools and request.step < 2 else "ok"

    async def read():
        return "x" * 5000

    def build():
        model, compaction = ScriptedModel(reply), Compaction(after_messages=99, keep=2)
        agent = reader(model, [read], compaction=compaction)
        if is_parallel:
            capped = reader(model, [tool(read, max_result_chars=200)], name="capped")
            last = reader(model, [], name="last", compaction=compaction)
            agent = Sequential("all", [Parallel("both", [agent, capped]), last])
        return Scenario(agent, "go")

    explore(build, budget=100)


@pytest.mark.slow
def test_races_around_refused_media():
    def build():
        hooks = Hooks(on_model_error=lambda *_: "Sorry")
        return Scenario(reader(Server(), hooks=hooks), ["see", BAD])

    explore(build, budget=100)
