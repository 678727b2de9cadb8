"""A user's own workflow, which Temporal's sandbox imports anew."""

from datetime import timedelta

from temporalio import workflow

from trioagent_bridge.temporal import AgentRequest, AgentResult, AgentWorkflow


@workflow.defn
class Parent:
    @workflow.run
    async def run(self) -> list[str]:
        child = await workflow.execute_child_workflow(AgentWorkflow.run, AgentRequest("one"))
        direct = await workflow.execute_activity(
            "trioagent.run",
            AgentRequest("two"),
            result_type=AgentResult,
            start_to_close_timeout=timedelta(minutes=1),
        )
        return [child.text, direct.text]


@workflow.defn
class Direct:
    @workflow.run
    async def run(self, seconds: int) -> str:
        result = await workflow.execute_activity(
            "trioagent.run",
            AgentRequest("go"),
            result_type=AgentResult,
            start_to_close_timeout=timedelta(seconds=seconds),
            heartbeat_timeout=timedelta(seconds=seconds),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        return result.text
