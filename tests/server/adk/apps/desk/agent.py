"""An ADK agent whose model does what the user's message names."""

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, LongRunningFunctionTool, ToolContext
from google.genai import types


def calling(name, signature=None, **args):
    call = types.FunctionCall(name=name, args=args)
    return types.Part(function_call=call, thought_signature=signature)


SCRIPT = {
    "think": [
        types.Part(text="Hm.", thought=True, thought_signature=b"\xfb\xff\x01"),
        types.Part(text="Thought.", thought_signature=b"\xfb\xff\x02"),
    ],
    "tools": [calling("note", b"\xfb\xff\x03", text="a"), calling("read")],
    "transfer": [calling("transfer_to_agent", agent_name="billing")],
    "refund": [calling("refund", amount=5)],
    "discount": [calling("discount")],
    "export": [calling("export")],
    "callback": [calling("callback")],
    "draw": [calling("draw", file="a.png"), calling("draw", file="user:b.png")],
    "mixed": [calling("read"), calling("export")],
}


class Scripted(BaseLlm):
    model: str = "scripted"

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts
        if results := [part.function_response for part in last if part.function_response]:
            said = [(each.name, "error" in each.response or each.response) for each in results]
            parts = [types.Part(text=f"Got {said}")]
        elif blob := last[-1].inline_data:
            parts = [types.Part(text=f"{blob.mime_type} {blob.data.hex()}")]
        elif last[0].text == "fail":
            raise RuntimeError("the model is down")
        else:
            parts = SCRIPT.get(last[0].text, [types.Part(text="Hello.")])
        for part in parts:
            if stream and part.text:
                piece = types.Part(text=part.text, thought=part.thought)
                yield LlmResponse(content=types.ModelContent([piece]), partial=True)
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=7, candidates_token_count=2, total_token_count=9
        )
        content = types.ModelContent(parts).model_copy(deep=True)
        yield LlmResponse(content=content, usage_metadata=usage)


def note(text: str, tool_context: ToolContext) -> dict:
    """Keep a note."""
    tool_context.state["note"] = text
    return {"kept": text}


def read(tool_context: ToolContext) -> str:
    """Read the plan."""
    return tool_context.state.get("plan", "none")


def refund(amount: int) -> dict:
    """Pay back."""
    return {"refunded": amount}


def discount(tool_context: ToolContext) -> dict:
    """Give a discount."""
    if (given := tool_context.tool_confirmation) is None:
        tool_context.request_confirmation(hint="How much?", payload={"percent": 0})
        return {"status": "asking"}
    return given.payload


async def draw(file: str, tool_context: ToolContext) -> dict:
    """Draw a picture."""
    picture = types.Part.from_bytes(data=b"\xfb\xff", mime_type="image/png")
    return {"version": await tool_context.save_artifact(file, picture)}


def export() -> dict:
    """Start an export."""
    return {"status": "pending"}


def callback() -> None:
    """Wait for a call."""


root_agent = LlmAgent(
    name="front",
    description="The front desk.",
    model=Scripted(),
    tools=[
        note,
        read,
        discount,
        draw,
        FunctionTool(refund, require_confirmation=True),
        LongRunningFunctionTool(export),
        LongRunningFunctionTool(callback),
    ],
    sub_agents=[LlmAgent(name="billing", model=Scripted(), output_key="said")],
)
