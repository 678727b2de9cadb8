"""This module has the agents of `trioagent demo --serve`.

They are slow, so that a person has time to stop them.
"""

import re
from collections.abc import Callable

import trio

from ... import (
    Agent,
    AgentTool,
    ModelReply,
    ModelRequest,
    Reasoning,
    Text,
    ToolCall,
    ToolContext,
    ToolResult,
    UserMessage,
    tool,
)
from ...testing import call

_SECONDS_A_WORD = 0.04


class _Script:
    """A model whose reply is a function of the request, and comes at the pace of a real one."""

    def __init__(self, reply: Callable[[ModelRequest], tuple[str, list[ToolCall]]]) -> None:
        self._reply = reply

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        text, calls = self._reply(request)
        for word in re.findall(r"\S+\s*", text):
            await trio.sleep(_SECONDS_A_WORD)
            emit(Text(word))
        return ModelReply([Text(text), *calls])


async def find_order(number: int, ctx: ToolContext) -> dict[str, object]:
    """Look up an order."""
    await trio.sleep(1)
    ctx.state["order"] = number
    return {"number": number, "item": "teapot", "cents": 2400}


async def check_stock(item: str) -> int:
    """Count what is on the shelf."""
    await trio.sleep(0.6)
    return 7


async def track_parcel(order: int, ctx: ToolContext) -> str:
    """Ask the carrier where a parcel is."""
    for place in ("left the warehouse", "at the depot", "on the van"):
        await trio.sleep(0.8)
        ctx.emit(place)
    return "out for delivery"


@tool(confirm=True, replay=False)
async def refund(order: int, cents: int, ctx: ToolContext) -> str:
    """Pay an order back."""
    await trio.sleep(1)
    ctx.state["refunded_cents"] = ctx.state.get("refunded_cents", 0) + cents
    return "refunded"


def _asked(request: ModelRequest) -> tuple[str, int]:
    """Return the latest message, and the order that it names."""
    text = next(m.text for m in reversed(request.messages) if isinstance(m, UserMessage))
    number = re.search(r"[0-9]{1,9}", text)
    return text, int(number[0]) if number else 42


def _warehouse(request: ModelRequest) -> tuple[str, list[ToolCall]]:
    if request.step == 0:
        calls = [call("check_stock", item="teapot"), call("track_parcel", order=_asked(request)[1])]
        return "Checking the shelf and the carrier.", calls
    return "The parcel is out for delivery, and 7 more are in stock.", []


def _shop(request: ModelRequest) -> tuple[str, list[ToolCall]]:
    text, order = _asked(request)
    if request.step == 0:
        return f"Let me look up order {order}, and ask the warehouse about it.", [
            call("find_order", number=order),
            call("warehouse", request=f"Where is order {order}?"),
        ]
    if "refund" not in text.lower():
        return (
            f"Order {order} is **out for delivery**.\n\n"
            "| Item | Price | In stock |\n|---|--:|--:|\n| Teapot | $24.00 | 7 |\n\n"
            "I am only a script, but the rest is real:\n\n"
            "- Stop or detach me while I work, and see what the timeline says.\n"
            "- Ask for a `refund`, which needs your approval."
        ), []
    if request.step == 1:
        return "I can refund it, if you approve.", [call("refund", order=order, cents=2400)]
    result = request.messages[-1]
    if isinstance(result, ToolResult) and result.error_code is None:
        return f"Done: $24.00 for order {order} is on its way back to you.", []
    if isinstance(result, ToolResult) and result.error_code == "DECLINED":
        return f"Very well: order {order} is not refunded.", []
    return "The refund was cut off, and may have gone through. I will not pay it twice.", []


warehouse = Agent("warehouse", model=_Script(_warehouse), tools=[check_stock, track_parcel])
agent = Agent("shop", model=_Script(_shop), tools=[find_order, AgentTool(warehouse), refund])
