"""Typed answers, model settings and the fallback model."""

import dataclasses
import datetime

import attrs
import pydantic
import pytest

from tests.support.basics import finish, gist, scripted
from tests.support.servers.openai_chat import calls, fails, serve
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Correction,
    InvalidOutput,
    ModelError,
    ModelMessage,
    ModelReply,
    ModelSettings,
    OpenAIChat,
    Runner,
    Sequential,
    Text,
    TextDelta,
    Workflow,
)
from trioagent.testing import ScriptedModel, call


class Pydantic(pydantic.BaseModel):
    total: int
    due: datetime.date
    note: str = "none"


@dataclasses.dataclass
class Dataclass:
    total: int
    due: datetime.date
    note: str = "none"


@attrs.frozen
class Attrs:
    total: int = attrs.field(validator=attrs.validators.ge(0))
    due: datetime.date
    note: str = attrs.Factory(lambda: "none")


GOOD = '{"total": 3, "due": "2030-01-02"}'
DUE = datetime.date(2030, 1, 2)


@pytest.mark.parametrize("kind", [Pydantic, Dataclass, Attrs])
async def test_the_output_is_validated_and_the_model_is_shown_its_error(kind, store):
    replies = "Sure!", '{"total": "many"}', f"```json\n{GOOD}\n```"
    agent = scripted(*replies, output_type=kind, output_key="invoice", instruction="Be exact.")
    async with Runner(agent, store=store) as runner:
        record = await runner.run("go", session="s")
        assert record.output == kind(total=3, due=DUE)
        assert [await runner.get(record.id)] == await runner.runs() == [record]
        data = (await runner.session("s")).state["invoice"]
    async with Runner(None, store=store) as runner:
        assert (await runner.get(record.id)).output == data
    assert data == {"total": 3, "due": "2030-01-02", "note": "none"}
    request = agent.model.requests[-1]
    assert request.instruction.startswith("Be exact.\n\n")
    assert request.output_schema["required"] == ["total", "due"]
    assert "total: Input should be a valid integer" in request.messages[-1].text
    assert "due: Field required" in request.transcript()[-1].text


async def test_a_fence_full_of_blank_lines_is_read_at_once():
    blank = "\n" * 20_000
    agent = scripted(f"```json{blank}[1]", f"```JSON{blank}[2]{blank}```", output_type=list[int])
    async with Runner(agent) as runner:
        assert (await runner.run("go")).output == [2]


async def test_retries_are_bounded_and_a_resume_has_more():
    bad = '{"total": -1, "due": "2030-01-02"}'
    agent = scripted(bad, bad, bad, GOOD, output_type=Attrs, output_retries=1)
    async with Runner(agent) as runner:
        with pytest.raises(InvalidOutput, match=r"in 2 tries .*must be >= 0"):
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).output is None
        assert (await finish(runner, "r")).output == Attrs(3, DUE)


async def test_types_nest_and_pass_through_composed_agents_and_tools():
    @attrs.frozen
    class Batch:
        invoices: list[Attrs | None]

    async def flow(ctx):
        seen.append((await ctx.run(reader)).output)

    reader, seen = scripted(f'{{"invoices": [{GOOD}, null]}}', name="reader", output_type=Batch), []
    team = Sequential("team", [Workflow("flow", flow, [reader])])
    boss = scripted(call("team", request="go"), "done", tools=[AgentTool(team)])
    async with Runner(boss) as runner:
        await runner.run("go")
        assert [(await runner.runs())[1].output] == seen == [Batch([Attrs(3, DUE), None])]
    assert boss.model.requests[-1].messages[-1].value["invoices"][0]["total"] == 3


async def test_settings_reach_the_server_and_a_forced_choice_holds_once():
    async def look():
        return "seen"

    settings = ModelSettings(
        temperature=0,
        max_tokens=9,
        tool_choice="look",
        extra_body={"seed": 4},
        extra_headers={"X-Team": "billing"},
    )
    async with serve(calls(("look", {})), "done") as server:
        model = OpenAIChat("m", base_url=server.url, extra_body={"temperature": 1, "top_k": 2})
        async with Runner(Agent("a", model=model, tools=[look], settings=settings)) as runner:
            await runner.run("go")
    first, second = server.requests
    due = {"temperature": 0, "max_tokens": 9, "seed": 4, "top_k": 2}
    assert due.items() <= first.json.items()
    assert first.json["tool_choice"] == {"type": "function", "function": {"name": "look"}}
    assert ("tool_choice" in second.json, second.headers["x-team"]) == (False, "billing")


async def test_the_format_is_asked_of_a_server_that_takes_it_and_other_agents_are_retold():
    async with serve(fails(400, "response_format is not supported"), GOOD) as server:
        reader = Agent("reader", model=OpenAIChat("m", base_url=server.url), output_type=Pydantic)
        async with Runner(Sequential("s", [scripted("three", name="first"), reader])) as runner:
            assert (await runner.run("go")).output.total == 3
    first, second = (request.json for request in server.requests)
    assert first["response_format"]["json_schema"]["schema"]["required"] == ["total", "due"]
    assert "response_format" not in second
    assert second["messages"][1:] == [
        {"role": "user", "content": "go\n\n[The agent first said:] three"}
    ]


async def test_a_header_that_the_server_echoes_stays_out_of_the_error():
    settings = ModelSettings(extra_headers={"api-key": "very-secret-key"})
    async with serve(fails(401, "very-secret-key is wrong")) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url), settings=settings)
        async with Runner(agent) as runner:
            with pytest.raises(ModelError, match="is wrong") as caught:
                await runner.run("go")
    assert "very-secret" not in f"{caught.value} {settings!r}"


class Broken:
    closed = False

    async def generate(self, request, emit):
        emit(Text("half an ans"))
        raise OSError("gone")

    async def aclose(self):
        self.closed = True


async def test_the_fallback_answers_and_what_was_shown_before_is_marked_interrupted(caplog):
    spare = scripted("whole")
    async with Runner(Agent("a", model=Broken(), fallback=spare.model)) as runner:
        async with runner.start("go") as run:
            events = [e async for e in run if isinstance(e, TextDelta | ModelMessage)]
    assert [(e.text, getattr(e, "interrupted", None)) for e in events] == [
        ("half an ans", None),
        ("half an ans", True),
        ("whole", None),
        ("whole", False),
    ]
    assert gist(spare.model.requests[0].messages) == [("user", "go")]
    assert (run.record.usage.model_calls, "its fallback is asked" in caplog.text) == (2, True)


async def test_if_the_fallback_fails_too_the_run_does_and_both_are_closed():
    async with Runner(agent := Agent("a", model=Broken(), fallback=Broken())) as runner:
        with pytest.raises(ModelError, match="gone"):
            await runner.run("go")
    assert (agent.model.closed, agent.fallback.closed) == (True, True)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: scripted("x", output_type=Broken), "has no JSON Schema"),
        (lambda: scripted("x", output_retries=-1), "0 or more"),
        (lambda: scripted("x", settings={"temperature": 0}), "a ModelSettings"),
        (lambda: Agent("a", model=ScriptedModel([]), fallback="gpt"), "a model object"),
        (lambda: ModelSettings(temperature="hot"), "must be a number"),
        (lambda: ModelSettings(max_tokens=0), "over 0"),
        (lambda: ModelSettings(extra_headers={"a": "b\r\nc: d"}), "one line"),
        (lambda: ModelSettings(extra_body={"a": b""}), "not JSON"),
    ],
)
def test_bad_input(make, error):
    with pytest.raises((TypeError, ValueError), match=error):
        make()


async def test_a_model_that_never_waits_can_be_stopped_between_corrections():
    class Stubborn:
        async def generate(self, request, emit):
            return ModelReply([Text("no")])

    async with Runner(Agent("a", model=Stubborn(), output_type=int, output_retries=400)) as runner:
        async with runner.start("go") as run:
            async for event in run:
                if isinstance(event, Correction):
                    run.stop(Abort())
    assert run.record.status == "aborted"
    assert run.record.usage.model_calls < 20
