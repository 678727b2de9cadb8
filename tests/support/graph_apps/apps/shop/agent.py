"""An ADK graph that takes the route which the user's message names."""

import asyncio
import os

from fastapi.openapi.models import APIKey
from google.adk import Context, Event, Workflow
from google.adk.agents import LlmAgent
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, ToolContext
from google.adk.workflow import JoinNode, node
from google.genai import types

# The nodes, tools and replies that have been entered in this process.
ENTERED = []


class Caller(BaseLlm):
    """A model that calls its `tools` in one message, and then says what they gave."""

    model: str = "caller-1"
    tools: list[str]

    async def generate_content_async(self, llm_request, stream=False):
        ENTERED.append("model")
        last = llm_request.contents[-1].parts
        if results := [part.function_response for part in last if part.function_response]:
            text = f"Got {[each.response for each in results]}."
            for piece in (text[:4], text[4:]) if stream else ():
                yield LlmResponse(content=types.ModelContent(piece), partial=True)
            parts = [types.Part(text=text)]
        else:
            parts = [types.Part.from_function_call(name=n, args={"cents": 5}) for n in self.tools]
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=7, candidates_token_count=2, total_token_count=9
        )
        yield LlmResponse(content=types.ModelContent(parts), usage_metadata=usage)


async def pay(cents: int, tool_context: ToolContext) -> dict:
    """Take a payment."""
    ENTERED.append("pay")
    tool_context.state["paid"] = cents
    return {"paid": cents}


async def refund(cents: int) -> dict:
    """Pay back."""
    ENTERED.append("refund")
    return {"refunded": cents}


async def ship(cents: int) -> dict:
    """Send a parcel, which takes for ever while the shop is shut."""
    ENTERED.append("ship")
    if os.environ.get("SHOP_IS_SHUT"):
        await asyncio.Event().wait()
    return {"shipped": True}


def triage(node_input: str):
    ENTERED.append("triage")
    return Event(route=node_input, output=node_input, state={"wish": node_input})


def stock():
    return 3


async def price():
    await asyncio.sleep(0.05)
    return {"cents": 5}


def announce():
    for piece in ("All ", "done."):
        yield Event(message=piece, partial=True)
    yield Event(message="All done.")


def choose():
    yield Event(message="We have two.")
    yield RequestInput(interrupt_id="colour", message="Which colour?", payload=["red", "blue"])


def wrap(node_input):
    ENTERED.append("wrap")
    return {"wrapped": node_input}


def recall(ctx: Context):
    """Give the earlier turns, as ADK's code sees them."""
    return [
        " ".join(filter(None, [event.author, *map(_told, _parts(event)), _output(event)]))
        for event in ctx.session.events
        if event.invocation_id != ctx.invocation_id
    ]


def _parts(event):
    return event.content.parts if event.content else ()


def _output(event):
    return None if event.output is None else f"= {event.output}"


def _told(part):
    if response := part.function_response:
        return f"{response.name}: {'error' if 'error' in response.response else response.response}"
    return f"{part.function_call.name}()" if part.function_call else part.text


KEY = AuthConfig(
    auth_scheme=APIKey.model_validate({"in": "header", "name": "X-Key"}),
    raw_auth_credential=AuthCredential(auth_type="apiKey", api_key="unset"),
    credential_key="shop_key",
)


@node(auth_config=KEY, rerun_on_resume=True)
def unlock(ctx: Context):
    return f"The key has {len(ctx.get_auth_response(KEY).api_key)} letters."


join = JoinNode(name="join")
cashier = LlmAgent(name="cashier", model=Caller(tools=["pay"]), tools=[pay])
packer = LlmAgent(name="packer", model=Caller(tools=["pay", "ship"]), tools=[pay, ship])
returns = LlmAgent(
    name="returns",
    model=Caller(tools=["refund"]),
    tools=[FunctionTool(refund, require_confirmation=True)],
)
ROUTES = {"order": (stock, price), "ask": choose, "refund": returns, "ship": packer}
root_agent = Workflow(
    name="shop",
    edges=[
        ("START", triage, {**ROUTES, "recall": recall, "key": unlock}),
        ((stock, price), join, cashier, announce),
        (choose, wrap),
    ],
)
