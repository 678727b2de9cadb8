"""An agent as another agent's tool.

It is an ordinary tool that starts a nested run, so stops, resumes and questions reach its agent
as they reach any child. It lives here and not in `agents`, because it needs a runner's worker.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from trio.lowlevel import enable_ki_protection

from ..agents._agent import BaseAgent
from ..agents._family import Delegate
from ..engine._resources import resources_open
from ..records._parts import to_parts
from ..records._state import Change, is_shared
from ..records._values import dumps
from ..stopping._tree import blocks_around_caller
from ..tools._context import ToolContext
from ..tools._tool import Confirm, string_argument, string_parameter
from ._admission import Request
from ._nesting import RunScope
from ._run import RunBlock


class AgentStopped(Exception):
    """The child was stopped on its own, so its partial text is no answer."""


class AgentTool(Delegate):
    """Offers `agent` as a tool with one argument, `request`. Its answer is the result.

    The agent runs as a nested run in a session of its own, which begins with the call's state. Its
    changes to that state come back with its answer. Keys that begin with `app:` or `user:` are the
    exception, because they are written as each of its own calls ends. If the nested run fails, or
    is stopped on its own, the model gets the error `TOOL_ERROR`.

    The other arguments are the options of `tool`.
    """

    def __init__(
        self,
        agent: BaseAgent,
        *,
        name: str | None = None,
        timeout: float | None = None,
        background: bool = False,
        confirm: Confirm = False,
        confirm_timeout: float | None = None,
        max_result_chars: int | None = None,
    ):
        if not isinstance(agent, BaseAgent):
            raise TypeError(f"AgentTool takes an Agent, not {type(agent).__name__}")
        super().__init__(
            agent.name if name is None else name,
            timeout=timeout,
            background=background,
            confirm=confirm,
            confirm_timeout=confirm_timeout,
            max_result_chars=max_result_chars,
        )
        self.agent = agent

    @property
    def description(self) -> str:
        return self.agent.description or f"Ask the agent {self.agent.name}."

    @property
    def parameters(self) -> Mapping[str, Any]:
        return string_parameter("request", description="What to ask of this agent.")

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        return functools.partial(self._ask, string_argument(args, "request"))

    @enable_ki_protection
    async def _ask(self, text: str, ctx: ToolContext) -> Any:
        worker = next(b.worker for b in blocks_around_caller() if isinstance(b, RunScope))
        # The child reads and writes the shared keys in the store, as any run of this user does.
        before = {key: ctx.state[key] for key in ctx.state if not is_shared(key)}
        request = Request(
            agent=self.agent,
            parts=to_parts(text),
            state=Change(before),
            deps=ctx.deps,
            delegated=True,
        )
        grace = worker.settings.grace
        async with resources_open(self.agent, grace), RunBlock(lambda: worker, request) as run:
            record = await run.wait()
        if record.status != "completed":
            raise AgentStopped(f"{self.agent.name} was {record.status}: {record.reason!r}")
        after = run._own_state()
        for key in before.keys() - after.keys():
            del ctx.state[key]
        for key, value in after.items():
            if key not in before or dumps(value) != dumps(before[key]):
                ctx.state[key] = value
        return record.output
