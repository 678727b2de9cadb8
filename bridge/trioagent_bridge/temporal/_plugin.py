"""This module adds the workflow and its activities to a Temporal worker."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from trioagent import Runner

from ..into_trio._runner import AsyncioRunner, wrap_runner
from ._activities import Activities
from ._conversion import convert_cheaply
from ._instances import with_instances
from ._undos import UndoWorkflow
from ._updates import guard_updates
from ._workflow import AgentWorkflow, ContinuedWorkflow

# An activity hears of a cancel, a pause or a reset only in the reply to a heartbeat, and Temporal's
# worker holds heartbeats back for up to a minute unless it is told otherwise.
_HEARTBEAT_INTERVAL = timedelta(seconds=2)
_TEMPORALS_INTERVAL = timedelta(seconds=60)


class AgentPlugin(SimplePlugin):
    """Makes a Temporal worker run an agent: `Worker(client, ..., plugins=[AgentPlugin(runner)])`.

    The worker keeps a copy of `runner` entered for as long as it runs, and hands the live runs over
    when it shuts down. If you give a `Runner`, its `make_deps` and `on_abort` run on Trio. If you
    give an `AsyncioRunner`, they run on the worker's loop.
    """

    def __init__(self, runner: Runner | AsyncioRunner) -> None:
        if not isinstance(runner, Runner | AsyncioRunner) or runner.agent is None:
            raise TypeError("AgentPlugin takes a Runner or an AsyncioRunner that has an agent")
        if runner.store is None:
            raise ValueError(
                "this runner has no store, so a retry would begin its run again: "
                "give it one that all the workers share"
            )
        copy = runner.with_store(runner.store)
        self._runner = wrap_runner(copy) if isinstance(copy, Runner) else copy
        activities = Activities(self._runner, runner.agent.name)
        super().__init__(
            "trioagent",
            workflows=[AgentWorkflow, ContinuedWorkflow, UndoWorkflow],
            activities=[
                activities.run,
                activities.resume,
                activities.watch,
                activities.answer,
                activities.abort,
                activities.undo,
            ],
            workflow_runner=lambda given: with_instances(_pass_through(given), convert_cheaply),
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        """Temporal calls this to add the workflows and activities to a worker's settings."""
        config = super().configure_worker(config)
        if config.get("max_heartbeat_throttle_interval") == _TEMPORALS_INTERVAL:
            config["max_heartbeat_throttle_interval"] = _HEARTBEAT_INTERVAL
        converter = config["client"].data_converter
        encoded = bool(converter.payload_codec or converter.external_storage)
        config["workflow_runner"] = guard_updates(config["workflow_runner"], encoded=encoded)
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """Temporal calls this to run the worker inside the runner. A cancel hands runs over."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._runner)
            except Exception:
                # `async with worker` would wait for ever to shut down a worker that never ran.
                await asyncio.gather(worker.shutdown(), next(worker), return_exceptions=True)
                raise
            await next(worker)


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Keep the sandbox from importing Trio anew for each workflow, which its rules forbid."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    restrictions = runner.restrictions.with_passthrough_modules("trioagent", "trioagent_bridge")
    return dataclasses.replace(runner, restrictions=restrictions)
