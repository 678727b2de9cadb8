"""An ADK agent that has a graph as its tool. The graph asks a question."""

from google.adk import Event, Workflow
from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types
from pydantic import BaseModel


class Scripted(BaseLlm):
    model: str = "scripted"

    async def generate_content_async(self, llm_request, stream=False):
        if result := llm_request.contents[-1].parts[0].function_response:
            part = types.Part(text=f"Got {result.response}.")
        else:
            part = types.Part.from_function_call(name="paint", args={"what": "door"})
        yield LlmResponse(content=types.ModelContent([part]))


class Job(BaseModel):
    what: str


def choose(node_input: Job):
    yield Event(message="We have two.")
    yield RequestInput(interrupt_id="colour", message="Which colour?")


def brush(node_input):
    return {"painted": node_input}


paint = Workflow(
    name="paint", description="Paint.", input_schema=Job, edges=[("START", choose, brush)]
)
app = App(
    name="clerk",
    root_agent=LlmAgent(name="clerk", model=Scripted(), tools=[paint]),
    resumability_config=ResumabilityConfig(is_resumable=True),
)
