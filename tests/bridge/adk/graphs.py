"""ADK apps that ADK has to run by itself, each noting the work that it has finished.

Their models are pure functions of the request, so that any process can go on with a run.
"""

import asyncio

import attrs
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult
from google.adk.events import Event, EventActions, RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import START, JoinNode, RetryConfig, Workflow, node
from google.genai import types

from trioagent_bridge.adk import from_adk


@attrs.define
class World:
    """What an app has done. Each piece of work awaits `at(name)` before it counts as done."""

    done: list = attrs.Factory(list)
    call_ids: list = attrs.Factory(list)
    seconds: float = 0

    async def at(self, name):
        await asyncio.sleep(self.seconds)

    async def work(self, name):
        await self.at(name)
        self.did(name)

    def did(self, name):
        self.done.append(name)

    def model(self, *calls):
        return Caller(world=self, calls=calls)

    def tool(self, name, **options):
        async def function(tool_context):
            self.call_ids.append((name, tool_context.function_call_id))
            await self.work(name)
            tool_context.state[name] = tool_context.state.get(name, 0) + 1
            return {"did": name}

        function.__name__ = name
        return FunctionTool(function, **options)

    def step(self, name, give=lambda node_input: None, **options):
        async def function(node_input=None):
            await self.work(name)
            return give(node_input)

        return node(function, name=name, **options)


class Caller(BaseLlm):
    """Gives each of `calls` in turn, and then answers. A tuple names tools, and a text is code."""

    model: str = "caller"
    world: object
    calls: tuple

    async def generate_content_async(self, llm_request, stream=False):
        agent, contents = llm_request.config.labels["adk_agent_name"], llm_request.contents
        last_asked = max(at for at, each in enumerate(contents) if _is_asked(each))
        turn = sum(each.role == "model" for each in contents[last_asked:])
        text = f"{agent} has done {turn}."
        if stream and turn >= len(self.calls):
            yield LlmResponse(content=types.ModelContent(text[:4]), partial=True)
        await self.world.work(f"{agent} reply {turn}")
        wanted = self.calls[turn] if turn < len(self.calls) else text
        if isinstance(wanted, tuple):
            args = {"request": "go"} if wanted[0].startswith("ask_") else {}
            wanted = [types.Part.from_function_call(name=name, args=args) for name in wanted]
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=10, candidates_token_count=1
        )
        content = types.Content(role="model", parts=types.ModelContent(wanted).parts)
        yield LlmResponse(content=content, usage_metadata=usage, finish_reason="STOP")


def _is_asked(content):
    text = content.parts[0].text or ""
    return content.role == "user" and bool(text) and "tool_output" not in text


def app_of(root):
    return App(name="shop", root_agent=root)


def agent_of(root, **options):
    # ADK 2.14 runs no code without an artifact service.
    return from_adk(app_of(root), artifact_service=InMemoryArtifactService(), **options)


def graph(*edges, name="flow", **options):
    return Workflow(name=name, edges=list(edges), **options)


def line(world):
    """Nodes that give nothing, a message and a value, around an agent with parallel calls."""

    async def tell():
        yield Event(message="Telling")
        await world.work("tell")
        yield Event(message="Told.")

    tools = [world.tool("hold"), world.tool("pay"), world.tool("mail")]
    clerk = LlmAgent(name="clerk", model=world.model(("hold", "pay"), ("mail",)), tools=tools)
    take = world.step("take", lambda _: "an order")
    return graph(
        (
            START,
            world.step("quiet"),
            take,
            clerk,
            world.step("form", lambda _: {}),
            world.tool("file"),
            tell,
        )
    )


def routes(world):
    """A loop that a route ends."""

    async def count(ctx):
        await world.work(f"count {(n := ctx.state.get('n', 0) + 1)}")
        return Event(output=n, state={"n": n}, route="again" if n < 3 else "done")

    end = world.step("end", lambda n: f"Counted to {n}.")
    return graph((START, count), (count, {"again": count, "done": end}))


def joins(world):
    """Branches that are joined, one of them a graph."""
    left = world.step("left", lambda _: 1)
    inner = graph(
        (START, world.step("first", lambda _: 2), world.step("second", lambda n: n + 1)),
        name="right",
    )
    join = JoinNode(name="join")
    return graph((START, (left, inner), join, world.step("sum", lambda got: sum(got.values()))))


def race(world):
    """One node that each of two branches sets off, in the order in which they end."""

    async def ship(node_input):
        await world.work(f"ship {node_input}")

    a, b = world.step("a", lambda _: "a"), world.step("b", lambda _: "b")
    return graph((START, (a, b), ship))


def dynamic(world):
    """A node that runs others, side by side, and survives the failure of one."""

    @node
    async def pack(node_input):
        await world.work(f"pack {node_input}")
        if node_input == 2:
            raise LookupError("sold out")
        return node_input * 10

    @node(rerun_on_resume=True)
    async def plan(ctx):
        packed = await asyncio.gather(*(ctx.run_node(pack, n) for n in (0, 1)))
        try:
            await ctx.run_node(pack, 2)
        except Exception as error:
            packed.append(type(error.error).__name__)
        await world.work("plan")
        return packed

    return graph((START, plan, world.step("end", str)))


def retries(world):
    """A node whose first two tries fail."""

    @node(retry_config=RetryConfig(max_attempts=3, initial_delay=0.01, jitter=0))
    async def flaky(node_input):
        # A worker that has lost its lease can make the same try as the next, so numbers can skip.
        number = sum(each.startswith("try") for each in world.done) + 1
        await world.work(f"try {number}")
        if number < 3:
            raise ConnectionError("busy")
        return "Through."

    return graph((START, world.step("first", lambda _: 1), flaky, world.step("end", str)))


def questions(world):
    """An input, and then the confirmation of an agent's call."""

    def ask():
        return RequestInput(interrupt_id="which", message="Which?")

    tools = [world.tool("pay", require_confirmation=True)]
    clerk = LlmAgent(name="clerk", model=world.model(("pay",)), tools=tools)
    return graph((START, world.step("quiet"), ask, world.step("take", str), clerk))


class Twice(BaseAgent):
    """A custom agent, which runs its agent twice."""

    async def _run_async_impl(self, ctx):
        for _ in range(2):
            delta = {"rounds": (rounds := ctx.session.state.get("rounds", 0) + 1)}
            yield Event(
                author=self.name,
                invocation_id=ctx.invocation_id,
                content=types.ModelContent(f"Round {rounds}"),
                actions=EventActions(state_delta=delta),
            )
            async for event in self.sub_agents[rounds % 2].run_async(ctx):
                yield event


def _workers(world):
    return [
        LlmAgent(name=name, model=world.model((tool,)), tools=[world.tool(tool)])
        for name, tool in (("even", "mail"), ("odd", "pay"))
    ]


def custom(world):
    return Twice(name="twice", sub_agents=_workers(world))


def mixed(world):
    """A custom agent between two that are converted."""
    first, last = (LlmAgent(name=name, model=world.model()) for name in ("first", "last"))
    return SequentialAgent(name="line", sub_agents=[first, custom(world), last])


def code(world):
    class Executor(BaseCodeExecutor):
        def execute_code(self, invocation_context, code_execution_input):
            world.did(f"ran {code_execution_input.code}")
            return CodeExecutionResult(stdout="42")

    model = world.model("```tool_code\none()\n```", "```tool_code\ntwo()\n```")
    return LlmAgent(name="coder", model=model, code_executor=Executor())


def single_turn(world):
    """A converted agent whose call has ADK run another."""
    aide = LlmAgent(
        name="ask_aide", mode="single_turn", model=world.model(("pay",)), tools=[world.tool("pay")]
    )
    return LlmAgent(name="boss", model=world.model(("ask_aide",)), sub_agents=[aide])


def agent_tool(world):
    """An agent of a graph, with another as its tool."""
    aide = LlmAgent(name="ask_aide", model=world.model(("pay",)), tools=[world.tool("pay")])
    return graph(
        (START, LlmAgent(name="boss", model=world.model(("ask_aide",)), tools=[AgentTool(aide)]))
    )


APPS = [
    *(line, routes, joins, race, dynamic, retries, questions),
    *(custom, mixed, code, single_turn, agent_tool),
]


def answer(question):
    return True if question.kind == "confirm" else "the red one"
