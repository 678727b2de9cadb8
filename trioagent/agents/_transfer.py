"""The built-in tools with which a model ends its step: by a transfer, or by leaving a loop.

They only ask for actions through their context, as a user's tool can.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..records._errors import Refused
from ..tools._context import ToolContext
from ..tools._tool import InvalidArguments, Tool, string_parameter


class TransferToAgent(Tool):
    """The tool that hands the conversation to one of the agents around the caller."""

    NAME = "transfer_to_agent"

    def __init__(self, descriptions: Mapping[str, str]) -> None:
        super().__init__(self.NAME)
        self._agents = descriptions

    @property
    def description(self) -> str:
        agents = (f"- {name}: {text}".removesuffix(": ") for name, text in self._agents.items())
        return "\n".join(["Hand the conversation to an agent that suits it better:", *agents])

    @property
    def parameters(self) -> Mapping[str, Any]:
        return string_parameter("agent_name", enum=list(self._agents))

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Any]:
        if args.keys() != {"agent_name"} or args["agent_name"] not in list(self._agents):
            raise InvalidArguments(f"agent_name must be one of {', '.join(self._agents)}")
        return functools.partial(_transfer, args["agent_name"])


async def _transfer(name: str, ctx: ToolContext) -> dict[str, str]:
    ctx.transfer(name)
    return {"transferred_to": name}


async def refuse_transfer(target: str, ctx: ToolContext) -> None:
    """Stand in for a transfer that does not count."""
    raise Refused(
        f"This transfer was not made, because a later call of the message transferred to {target}."
    )


async def exit_loop(ctx: ToolContext) -> None:
    """End the loop. Call this only when the work is done."""
    ctx.end_loop()
    ctx.end_turn()
