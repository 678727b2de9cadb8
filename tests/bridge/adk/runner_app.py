"""A shop that logs its work to a file, and hangs in `ship` until a file says that it may go on.

As a program it begins or resumes the invocation "one", and prints the last thing that is said.
"""

import asyncio
import sys
import uuid
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.sessions import InMemorySessionService
from google.genai import types

from trioagent_bridge.adk import AdkRunner


class Shop:
    def __init__(self, folder):
        self.folder, self.shipping = Path(folder), asyncio.Event()
        self.store = self.folder / "runs.db"

    @property
    def log(self):
        return (self.folder / "log").read_text().split()

    def note(self, word):
        with (self.folder / "log").open("a") as log:
            print(word, file=log)

    def let_ship(self):
        (self.folder / "go").touch()

    def model(self, *tools):
        note = self.note

        class Model(BaseLlm):
            async def generate_content_async(self, llm_request, stream=False):
                note("model")
                parts = [part for content in llm_request.contents for part in content.parts]
                got = [part.function_response.response for part in parts if part.function_response]
                reply = " ".join(str(*each.values()) for each in got)
                if left := tools[len(got) :]:
                    reply = types.Part.from_function_call(name=left[0], args={})
                yield LlmResponse(content=types.ModelContent(reply))

        return Model(model="shop")

    def flat(self):
        def charge(tool_context):
            self.note("charge")
            return f"charged{tool_context.state.get('sum', '')}"

        async def ship(tool_context):
            if not (self.folder / "go").exists():
                self.shipping.set()
                print("shipping", flush=True)
                await asyncio.Event().wait()
            self.note("ship")
            return f"shipped{tool_context.state.get('sum', '')}"

        return LlmAgent(name="shop", model=self.model("charge", "ship"), tools=[charge, ship])

    def nested(self):
        service = InMemorySessionService()
        return self._around(lambda: {"session_service": service}, lambda: str(uuid.uuid4()))

    def nested_with_a_store(self):
        return self._around(lambda: {"store": self.store}, lambda: None)

    def nested_with_a_named_session(self):
        return self._around(lambda: {"store": self.folder / "inner.db"}, lambda: "fixed")

    def _around(self, options, name):
        async def delegate():
            runner = AdkRunner(agent=self.flat(), app_name="inner", **options())
            service = options().get("session_service", runner.session_service)
            session = await service.create_session(app_name="inner", user_id="x", session_id=name())
            request = {"session_id": session.id, "new_message": types.UserContent("buy")}
            events = [event async for event in runner.run_async(user_id="x", **request)]
            after = await service.get_session(app_name="inner", user_id="x", session_id=session.id)
            assert [event.id for event in after.events[1:]] == [event.id for event in events]
            return f"{len(events)}:{events[-1].content.parts[0].text}"

        return LlmAgent(name="front", model=self.model("delegate"), tools=[delegate])

    def runner(self, kind="flat", **options):
        options = {"store": self.store, "auto_create_session": True, **options}
        return AdkRunner(agent=getattr(self, kind)(), app_name="app", **options)


async def main(folder, kind):
    runner = Shop(folder).runner(kind)  # It is never closed, and the process must still end.
    request = {"invocation_id": "one", "new_message": types.UserContent("buy")}
    async for event in runner.run_async(user_id="u", session_id="s", **request):
        said = event.content.parts[0].text
    print(said)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
