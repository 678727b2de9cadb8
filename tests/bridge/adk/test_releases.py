"""What differs between the allowed releases of ADK is done as the installed release does it.

`.ci/run` runs this file on the oldest release, on the newest, and on one in between.
"""

import json
import threading

import pydantic
from google.adk.agents import LlmAgent
from google.adk.tools import AgentTool

from tests.bridge.adk.twins import ADKS_WARNINGS, Script, on_both, same, use

pytestmark = ADKS_WARNINGS


class City(pydantic.BaseModel):
    name: str
    mayor: str | None
    river: str | None = None


class AliasedCity(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(serialize_by_alias=True, validate_by_name=True)

    name: str = pydantic.Field(alias="cityName")


def asking_an_atlas(arguments, answer, **schemas):
    def app(seen):
        model = seen.model(boss=[use("atlas", **arguments), "Done."], atlas=[answer])
        atlas = LlmAgent(name="atlas", model=model, **schemas)
        return LlmAgent(name="boss", model=model, tools=[AgentTool(atlas)])

    return app


def result_of_atlas(seen):
    [part] = seen.requests["boss"][-1]["contents"][-1]["parts"]
    return part["function_response"]["response"]


async def test_a_none_in_the_output_of_a_nested_agent():
    answer = json.dumps({"name": "Rome", "mayor": None, "river": None})
    ours = await same(asking_an_atlas({"request": "Rome?"}, answer, output_schema=City))
    assert result_of_atlas(ours)["name"] == "Rome"


async def test_arguments_that_do_not_fit_a_nested_agent():
    ours = await same(asking_an_atlas({"name": 7}, "Unused.", input_schema=City))
    assert "name" in result_of_atlas(ours)["error"]
    assert not ours.requests["atlas"]


async def test_aliases_in_the_input_of_a_nested_agent():
    ours = await same(asking_an_atlas({"cityName": "Rome"}, "Old.", input_schema=AliasedCity))
    assert result_of_atlas(ours) == {"result": "Old."}


async def test_a_model_learns_the_session_where_litellm_looks_for_it():
    def app(seen):
        class Grouping(Script):
            def generate_content_async(self, llm_request, stream=False):
                seen.log.append(getattr(llm_request, "_session_id", "no such field"))
                return super().generate_content_async(llm_request, stream)

        return LlmAgent(name="guide", model=seen.model(Grouping, guide=["Done."]))

    assert (await same(app)).log in (["s"], ["no such field"])


async def test_a_sync_tool_leaves_the_thread_of_the_loop():
    def app(seen):
        def where() -> str:
            seen.log.append(threading.get_ident())
            return "here"

        async def before(tool, args, tool_context):
            seen.log.append(threading.get_ident())

        model = seen.model(guide=[use("where"), "Done."])
        return LlmAgent(name="guide", model=model, tools=[where], before_tool_callback=before)

    theirs, ours = await on_both(app)
    assert (len(set(theirs.log)), len(set(ours.log))) == (1, 2)
