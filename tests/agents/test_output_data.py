"""A typed answer is stored as data that fits its own schema, whoever has given it."""

import dataclasses
import datetime
import json
from typing import Annotated

import attrs
import pydantic
import pytest
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from tests.support.basics import scripted
from trioagent import Hooks, Runner


class Camel(pydantic.BaseModel, alias_generator=to_camel):
    first_name: str = "nobody"


class Either(Camel, populate_by_name=True):
    pass


class TwoNames(pydantic.BaseModel):
    people: list[Camel] = pydantic.Field(validation_alias="in", serialization_alias="out")
    count: int = pydantic.Field(default=0, serialization_alias="n")


class Row(TypedDict):
    first_name: Annotated[str, pydantic.Field(alias="firstName")]


@attrs.frozen
class Private:
    _name: str


@dataclasses.dataclass
class Visit:
    at: datetime.datetime


ANN = {"firstName": "Ann"}
CASES = [
    (list[pydantic.HttpUrl], ["https://example.com/a"]),
    (datetime.date, "2030-01-02"),
    (Camel, ANN),
    (Either, {"first_name": "Ann"}),
    (pydantic.RootModel[dict[str, Camel]], {"a": ANN}),
    (TwoNames, {"in": [ANN], "count": 0}),
    (Row, ANN),
    (Private, {"name": "Ann"}),
    (Visit, {"at": "2030-01-02T12:00:00+00:00"}),
]


async def answer(kind, reply, **options):
    agent = scripted(reply, output_type=kind, output_key="answer", **options)
    async with Runner(agent) as runner:
        record = await runner.run("go", session="s")
        return record.output, (await runner.session("s")).state["answer"]


@pytest.mark.parametrize(("kind", "data"), CASES, ids=lambda each: str(each)[-20:])
async def test_an_answer_is_stored_as_its_schema_has_it(kind, data):
    output, stored = await answer(kind, json.dumps(data))
    assert stored == data

    async def give(ctx):
        return output

    assert await answer(kind, "unused", hooks=[Hooks(before_agent=give)]) == (output, data)


async def test_a_hook_may_give_data_that_has_the_names_of_the_fields():
    async def give(ctx):
        return {"people": [{"first_name": "Ann"}]}

    _, stored = await answer(TwoNames, "unused", hooks=[Hooks(before_agent=give)])
    assert stored == {"in": [ANN], "count": 0}


async def test_a_default_does_not_replace_what_a_hook_gives_by_name():
    async def give(ctx):
        return {"first_name": "Ann"}

    assert (await answer(Camel, "unused", hooks=[Hooks(before_agent=give)]))[1] == ANN
