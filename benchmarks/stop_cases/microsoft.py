"""Microsoft's Agent Framework, with its Chat Completions client and its stores in files.

An agent stores its history after each model call. It is also tried inside a functional workflow,
which has a checkpoint after each step.
"""

import json
from functools import partial

from agent_framework import (
    Agent,
    AgentSession,
    ChatResponse,
    Content,
    FileCheckpointStorage,
    FileHistoryProvider,
    FunctionInvocationContext,
    Message,
    MiddlewareTermination,
    chat_middleware,
    function_middleware,
    step,
    tool,
    workflow,
)
from agent_framework.openai import OpenAIChatCompletionClient

from ._asyncio import cancel_midway
from ._script import CRASH_SCENES, NEXT_TURN, TASK
from ._stage import (
    CALLER_REPAIRS,
    FROM_APPROVAL,
    KILLED,
    PLAIN_SCENES,
    TOOL_RAISES,
    Stop,
    Way,
    kill,
    refund_by_caller,
)

NAME = "Microsoft Agent Framework"
PACKAGES = ["agent-framework-core", "agent-framework-openai"]
BACKEND = "asyncio"
LAZY_IMPORTS = ["openai.resources.chat"]


@function_middleware
async def pass_on(context, call_next):
    """Do nothing. A tool's context has the call's id only if there is some middleware."""
    await call_next()


def history(stage):
    return FileHistoryProvider(stage.folder / "history")


def build(stage, work=None, middleware=lambda name: [], **more):
    """Build the parent. `work` is the body of its tools, and `middleware` is by agent."""

    async def quick(ctx: FunctionInvocationContext) -> str:
        return await work("quick", ctx.metadata["call_id"])

    @tool(approval_mode="always_require" if stage.options.get("gated") else "never_require")
    async def slow(ctx: FunctionInvocationContext) -> str:
        return await work("slow", ctx.metadata["call_id"])

    async def child(request: str) -> str:
        return (await agent("child").run(request)).text

    def agent(name, *tools, **more):
        client = OpenAIChatCompletionClient(name, base_url=stage.url)
        tools = [quick, slow, *tools]
        return Agent(
            client, name=name, tools=tools, middleware=[pass_on, *middleware(name)], **more
        )

    work = work or stage.work
    return agent("parent", child, **more)


def storing(stage):
    providers = [history(stage)]
    return build(
        stage, context_providers=providers, require_per_service_call_history_persistence=True
    )


async def run(stage, messages):
    session = AgentSession(session_id="s")
    async for update in storing(stage).run(messages, session=session, stream=True):
        stage.hear(update.text)


async def cancel(stage):
    await cancel_midway(stage, partial(run, stage, TASK))


async def stop_with(stop, stage):
    await stage.stop_midway(partial(run, stage, TASK), stop)


async def stop_after_approval(stage):
    """Pause before the call for an approval that is always given, to have a state to go back to."""
    session = AgentSession(session_id="s")
    paused = await build(stage).run(TASK, session=session)
    answers = [each.to_function_approval_response(True) for each in paused.user_input_requests]
    state = [session.to_dict(), Message("user", answers).to_dict()]
    (stage.folder / "paused.json").write_text(json.dumps(state))
    work = partial(resume_from_approval, stage)
    if stage.scene == "charging":
        await stage.stop_midway(work, kill)
    else:
        await cancel_midway(stage, work)


async def resume_from_approval(stage):
    session, answer = json.loads((stage.folder / "paused.json").read_text())
    await build(stage).run(Message.from_dict(answer), session=AgentSession.from_dict(session))


async def stored(stage):
    return [message.to_dict() for message in await history(stage).get_messages("s")]


async def go_on(messages, stage):
    await run(stage, messages)


async def repair(stage):
    contents = [content for message in await stored(stage) for content in message["contents"]]
    answered = {each["call_id"] for each in contents if each["type"] == "function_result"}
    ids = {each["call_id"] for each in contents if each["type"] == "function_call"} - answered
    results = [Content.from_function_result(id, result="Stopped.") for id in ids]
    await run(stage, [Message("tool", results), Message("user", [NEXT_TURN])])


async def run_workflow(stage):
    """Run the agent in a workflow whose steps are model calls, charges and the tools' other work.

    If there is a checkpoint, the agent starts again and is given what those steps have stored.
    """

    @step(replay_key=lambda key: key)
    async def charge(key):
        return await stage.charge(key)

    @step(replay_key=lambda name, call_id: call_id)
    async def finish(name, call_id):
        return await stage.finish(name, call_id)

    @step(replay_key=lambda key, ask: key)
    async def model(key, ask):
        return await ask()

    async def work(name, call_id):
        receipt = await charge(call_id) if stage.charges(name) else ""
        return f"{await finish(name, call_id)} {receipt}"

    def middleware(name):
        @chat_middleware
        async def as_step(context, call_next):
            async def ask():
                await call_next()
                return [message.to_dict() for message in context.result.messages]

            messages = await model(f"{name}-{len(context.messages)}", ask)
            context.result = ChatResponse(messages=list(map(Message.from_dict, messages)))

        return [as_step]

    @workflow
    async def job(text: str) -> str:
        return (await build(stage, work, middleware).run(text)).text

    storage = FileCheckpointStorage(stage.folder / "checkpoints")
    built = job.build(checkpoint_storage=storage)
    if latest := await storage.get_latest(workflow_name="job"):
        await built.run(checkpoint_id=latest.checkpoint_id)
    else:
        await built.run(TASK)


async def stop_workflow(stage):
    if stage.scene == "charging":
        await stage.stop_midway(partial(run_workflow, stage), kill)
    else:
        await cancel_midway(stage, partial(run_workflow, stage))


async def leave(stage):
    async with build(stage).run(TASK, stream=True) as updates:
        async for update in updates:
            if stage.hear(update.text):
                stage.stopping()
                break
    await stage.linger()


SEQUELS = {
    "next_turns": [
        Way("a new message", partial(go_on, NEXT_TURN)),
        Way("results and a new message", repair, CALLER_REPAIRS),
    ],
    "resumes": [Way("the session and no message", partial(go_on, None))],
    "give_ups": [refund_by_caller(stored)],
}
STOPS = [
    Stop("task.cancel()", cancel, scenes=[*PLAIN_SCENES, "charged", "aborted"], **SEQUELS),
    Stop("SIGKILL", partial(stop_with, kill), KILLED, scenes=CRASH_SCENES, **SEQUELS),
    Stop(
        "the tool raises MiddlewareTermination",
        partial(stop_with, None),
        TOOL_RAISES,
        scenes=["parallel"],
        options={"raises": MiddlewareTermination},
        **SEQUELS,
    ),
    Stop(
        "a stop after an approval",
        stop_after_approval,
        FROM_APPROVAL,
        scenes=["tool", "parallel", "charged", "charging"],
        options={"gated": True},
        resumes=[Way("the paused session and the approval", resume_from_approval)],
    ),
    Stop(
        "a stop of a functional workflow",
        stop_workflow,
        scenes=["tool", "parallel", "nested", "charged", "charging"],
        resumes=[Way("the latest checkpoint", run_workflow)],
    ),
]
LEAVE = [Way("break out of the stream's block", leave)]
