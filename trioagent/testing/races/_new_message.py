"""Sends a new message in the scenario's session, in place of the next resume.

The message ends the scenario's run, if that is unfinished, and begins the session's next run. A
stand-in agent answers it, whose model and tool only check what they are shown. The scenario's own
agent must not, because its script and its check expect one run: a second would repeat its effects.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ... import Abort, Agent, ModelRequest, Runner, ToolCall, ToolContext
from .._scripted import ScriptedModel, call
from ._facts import NEXT_RUN, ROOT, SESSION, Facts
from ._promises import OVER
from ._scenario import Scenario
from ._store import ProcessStore
from .checks._next_run import check_history, check_state

# The options that finishing the old run takes. Hooks and budgets are for the scenario's own agent.
_KEPT_OPTIONS = ("app", "lease", "make_deps", "on_abort", "on_abort_timeout")


async def send_new_message(
    scenario: Scenario,
    process: ProcessStore,
    options: Mapping[str, Any],
    facts: Facts,
    on_admitted: Callable[[ProcessStore], None],
) -> None:
    """Send the message from `process`, and return once the new run has ended.

    `on_admitted` is called with `process` as soon as the message is stored.
    """

    def reply(request: ModelRequest) -> str | ToolCall:
        for promise, text in check_history(facts, request):
            facts.broken(promise, NEXT_RUN, text)
        return "Seen." if request.step else call("read_state")

    async def read_state(ctx: ToolContext) -> None:
        for promise, text in check_state(facts, ctx.state):
            facts.broken(promise, NEXT_RUN, text)

    # It has the same name, so that its runner has the same app and runs the old run's handler.
    stand_in = Agent(scenario.agent.name, model=ScriptedModel(reply), tools=[read_state])
    kept = {name: options[name] for name in _KEPT_OPTIONS if name in options}
    kept["effects"] = scenario._known_effects()
    old = facts.rows[ROOT]
    facts.aborted_by_message = old.status not in OVER and not isinstance(old.reason, Abort)
    facts.note(f"worker {process.number} gets a new message, for the kit's stand-in agent")
    # A run that waits for an answer, or that was handed over, yields only to an interruption.
    async with Runner(stand_in, store=process, busy="interrupt", **kept) as runner:
        block = runner.start("Hello?", session=SESSION, run_id=NEXT_RUN, deps=scenario.deps)
        async with block as run:
            on_admitted(process)
            record = await run.wait()
    if record.status != "completed":
        facts.broken(4, NEXT_RUN, f"nothing stopped the next run, and it ended {record.status}")
