"""Schemas go out in a form that providers take, and which still accepts what they did."""

import copy

from jsonschema import Draft202012Validator

from tests.support.servers.openai_chat import calls, serve
from trioagent import Agent, OpenAIChat, Runner, ToolSpec

from .scripted import scripted

INT, STR = {"type": "integer"}, {"type": "string"}


def shape(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array(**words):
    return shape(a={"type": "array", **words})


CAT = shape("kind", "lives", kind={"const": "cat"}, lives=INT)
DOG = shape("kind", kind={"const": "dog"}, name=STR)
PETS = {
    "$defs": {"Cat": CAT, "Dog": DOG},
    "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
}
# Each schema comes with arguments that fit it, and with some that must still not fit.
CASES = [
    ({}, [{}], [[]]),
    ({"properties": None, "required": None}, [{}], []),
    ({"anyOf": [{"type": None}, True, {"$ref": "#/none"}]}, [{}], []),
    (array(), [{"a": [1, "x"]}], [{"a": 1}]),
    (shape(a={"anyOf": [{"type": ["array", "null"]}]}), [{"a": None}, {"a": [1]}], [{"a": 1}]),
    (array(prefixItems=[INT, INT], maxItems=2), [{"a": [1, 2]}], [{"a": [1, "x"]}]),
    (array(prefixItems=[INT, STR], items=False), [{"a": [1, "x"]}], [{"a": [1, "x", 2]}]),
    (array(prefixItems=[INT]), [{"a": [1, None]}], []),
    (array(items=[INT, STR], additionalItems=False), [{"a": [1, "x"]}], [{"a": [1, None]}]),
    (PETS, [{"kind": "cat", "lives": 9}, {"kind": "dog"}], [{"kind": "cow"}, {"lives": 9}]),
    (shape(a=INT, b=INT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], []),
    ({"anyOf": [shape("a", a=INT), {"type": "null"}]}, [{"a": 1}], [{}]),
    ({"allOf": [shape("a", a=INT), shape("b", b=STR)]}, [{"a": 1, "b": ""}], [{"a": 1}]),
    (
        {"$ref": "#/$defs/N", "$defs": {"N": shape(n={"$ref": "#/$defs/N"})}},
        [{"n": {}}],
        [{"n": 1}],
    ),
    (
        {"anyOf": [shape(a=INT), shape(b={"$ref": "#/anyOf/0/properties/a"})]},
        [{"b": 1}],
        [{"b": "x"}],
    ),
    (shape(a={"minimum": 0, "exclusiveMinimum": True, "required": True}), [{"a": 1}], [{"a": 0}]),
    (shape(a=INT) | {"not": {"required": ["b"]}, "allOf": [{"$ref": "#"}]}, [{"a": 1}], []),
    (shape(required=INT, items=STR, anyOf=INT), [{"required": 1}], [{"required": "x"}]),
]


def arrays_in(value):
    if isinstance(value, dict) and "array" in value.get("type", ""):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(each)


async def as_sent(*schemas):
    tools = [ToolSpec(name=f"f{n}", description="", parameters=s) for n, s in enumerate(schemas)]
    async with scripted() as chat:
        await chat.ask("ok", tools=tools)
    return [tool["function"]["parameters"] for tool in chat.requests[0].json["tools"]]


async def test_a_schema_is_one_that_providers_take_and_means_the_same():
    before = copy.deepcopy(CASES)
    schemas = await as_sent(*[schema for schema, _, _ in CASES])
    for sent, (_, fitting, unfitting) in zip(schemas, CASES, strict=True):
        Draft202012Validator.check_schema(sent)
        assert (sent["type"], type(sent["properties"])) == ("object", dict)
        assert not sent.keys() & {"anyOf", "oneOf", "allOf", "not", "$ref"}
        assert all(type(a["items"]) is dict and "prefixItems" not in a for a in arrays_in(sent))
        fits = Draft202012Validator(sent).is_valid
        assert all(map(fits, fitting)), sent
        assert not any(map(fits, unfitting)), sent
    assert before == CASES


async def test_what_a_schema_can_no_longer_enforce_is_described():
    pets, pair, plain = await as_sent(PETS, array(prefixItems=[INT, STR], maxItems=2), CAT)
    assert '(1) kind = "cat", lives; (2) kind = "dog", name (optional)' in pets["description"]
    assert '{"type": "integer"}, {"type": "string"}' in pair["properties"]["a"]["description"]
    assert plain == CAT


async def test_a_tool_still_gets_only_valid_arguments():
    got = []

    async def mark(place: tuple[int, str]) -> None:
        got.append(place)

    script = calls(("mark", {"place": ["x", 1]}), ("mark", {"place": [1, "x"]}))
    async with serve(script, "ok") as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url), tools=[mark])
        async with Runner(agent) as runner:
            await runner.run("go")
    [tool] = server.requests[0].json["tools"]
    assert tool["function"]["parameters"]["properties"]["place"]["items"] == {"anyOf": [INT, STR]}
    assert got == [(1, "x")]
