"""A worker in the test's own process, and ways to look at its workflows."""

import asyncio
import contextlib
import dataclasses
import uuid
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import Replayer, Worker

from tests.bridge.temporal.rig import eventually
from tests.support.basics import scripted
from trioagent import (
    Answer,
    Deferred,
    MemoryStore,
    ToolContext,
    current_stop_reason,
    tool,
)
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner, asyncio_tool
from trioagent_bridge.temporal import AgentPlugin, AgentRequest, AgentWorkflow


class Hold:
    """A tool that waits on the loop until it is let go."""

    def __init__(self):
        self.entered, self.stopped, self.go = asyncio.Queue(), asyncio.Queue(), asyncio.Event()

        async def hold(ctx: ToolContext) -> str:
            self.entered.put_nowait(ctx.attempt)
            try:
                await self.go.wait()
            except asyncio.CancelledError:
                self.stopped.put_nowait(current_stop_reason())
                raise
            return "held"

        self.agent = scripted(call("hold"), "done", tools=[asyncio_tool(hold)])


@tool(confirm=True)
async def refund(cents: int) -> str:
    return "refunded"


def asking():
    return scripted(call("refund", cents=5), "done", tools=[refund])


async def job() -> Deferred:
    return Deferred()


def jobs(count, hold=None):
    """An agent that waits for `count` jobs, and that stays live until `hold` is let go."""
    calls, tools = [call("job") for _ in range(count)], [job]
    if hold:
        calls, tools = [*calls, call("hold")], [job, *hold.agent.tools]
    return scripted(calls, "done", tools=tools)


@dataclasses.dataclass
class Rig:
    client: Client
    runner: AsyncioRunner
    queue: str
    aborts: list
    handles: list = dataclasses.field(default_factory=list)

    async def begin(self, message="go", **options):
        request = AgentRequest(message, **{"run_id": "r", **options})
        return await self.begin_raw(request)

    async def begin_raw(self, *args, **options):
        self.handles.append(
            await self.client.start_workflow(
                AgentWorkflow.run, args=args, id=uuid.uuid4().hex, task_queue=self.queue, **options
            )
        )
        return self.handles[-1]

    async def histories(self, handle):
        """Return the history of each execution of a workflow."""
        found, run_id = [], handle.first_execution_run_id
        while run_id:
            execution = self.client.get_workflow_handle(handle.id, run_id=run_id)
            found.append(await execution.fetch_history())
            last = found[-1].events[-1]
            run_id = last.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        return found

    async def control(self, verb, handle):
        request = getattr(api, f"{verb.title()}ActivityRequest")(
            namespace="default",
            execution=WorkflowExecution(workflow_id=handle.id),
            type="trioagent.run",
        )
        await getattr(self.client.workflow_service, f"{verb}_activity")(request)


@contextlib.asynccontextmanager
async def working(address, agent, workflows=(), settings=None, queue=None, **options):
    """A worker. At its end, every history that it wrote must replay."""
    aborts, client = [], await Client.connect(address)
    options.setdefault("on_abort", lambda _, ctx: aborts.append(ctx.reason))
    options.setdefault("store", MemoryStore())
    runner = AsyncioRunner(agent, **options)
    rig = Rig(client, runner, queue or uuid.uuid4().hex, aborts)
    async with (
        runner,
        Worker(
            client,
            task_queue=rig.queue,
            workflows=workflows,
            plugins=[AgentPlugin(runner)],
            **settings or {"max_heartbeat_throttle_interval": timedelta(seconds=0.2)},
        ),
    ):
        yield rig
    replayer = Replayer(workflows=[], plugins=[AgentPlugin(runner)])
    for handle in rig.handles:
        for each in await rig.histories(handle):
            await replayer.replay_workflow(each)


async def questions(handle):
    return await eventually(lambda: handle.query(AgentWorkflow.questions))


async def latest(handle):
    return await eventually(lambda: handle.query(AgentWorkflow.latest))


async def failure(handle):
    with pytest.raises(WorkflowFailureError) as caught:
        await handle.result()
    error = caught.value
    while not isinstance(error, ApplicationError | CancelledError):
        error = error.cause
    return error


async def pending(handle, is_so):
    async def look():
        return [a for a in (await handle.describe()).raw_description.pending_activities if is_so(a)]

    return (await eventually(look))[0]


async def stored_answers(rig):
    events = rig.runner.events("r", follow=False)
    return [(event.call_id, event.value) async for event in events if isinstance(event, Answer)]


async def history(handle):
    return b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)
