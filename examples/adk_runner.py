"""An ADK app that calls its runner itself is detached in one tool, and resumed by another runner.

It needs the `adk` extra, and no key, because the model is scripted. Only the class of the runner
differs from plain ADK.
"""

import asyncio
import contextlib
import tempfile
import warnings
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

from trioagent import Detach
from trioagent_bridge.adk import AdkRunner

warnings.filterwarnings("ignore", r"\[EXPERIMENTAL\]")
shipping = asyncio.Event()


class Clerk(BaseLlm):
    """Charges, ships, and then says so."""

    model: str = "clerk"

    async def generate_content_async(self, llm_request, stream=False):
        parts = [part for content in llm_request.contents for part in content.parts]
        tools = ["charge", "ship"][sum(bool(part.function_response) for part in parts) :]
        reply = types.Part.from_function_call(name=tools[0], args={}) if tools else "On its way."
        yield LlmResponse(
            content=types.ModelContent(reply),
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=1, candidates_token_count=1
            ),
        )


def charge():
    """Charge the customer's card."""
    print("charged")
    return "charged"


async def ship():
    """Send the parcel."""
    if not shipping.is_set():
        shipping.set()
        await asyncio.Event().wait()  # The carrier does not answer the first time.
    print("shipped")
    return "shipped"


agent = LlmAgent(name="shop", model=Clerk(), tools=[charge, ship])


async def talk(store, message=None):
    async with AdkRunner(
        agent=agent, app_name="shop", store=store, auto_create_session=True
    ) as runner:
        async for event in runner.run_async(
            user_id="ada", session_id="s", invocation_id="order-1", new_message=message
        ):
            if event.is_final_response():
                print(event.content.parts[0].text)


async def main(store):
    task = asyncio.create_task(talk(store, types.UserContent("One kettle, please.")))
    await shipping.wait()
    task.cancel(Detach())
    with contextlib.suppress(asyncio.CancelledError):
        await task
    print("detached")
    await talk(store)  # Any process could do this. The card is not charged again.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "runs.db"))
