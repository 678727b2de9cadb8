"""A process on a store that uses only what the first release has, so that either can run it.

As a program it reads one command a line, as JSON, and answers each with a line.
"""

import json
import sys

import trio

import trioagent
from tests.stored.agents import NOTE, World, parent, scripted
from trioagent import Abort, Agent, Runner, TrioAgentError, tool
from trioagent.testing import ScriptedModel, call


def agents(currency):
    @tool(confirm=True)
    async def refund(cents: int, currency: str = currency) -> str:
        return f"{cents} {currency}"

    def cashier():
        return scripted("cashier", call("refund", cents=900), tools=[refund])

    asker = scripted("asker", NOTE, [call("pay", cents=1), call("order"), call("ask")])
    every = (
        cashier(),
        parent("manager", cashier()),
        asker,
        parent("top", parent("middle", asker)),
        Agent("looker", model=ScriptedModel(lambda request: str(request.messages[2].value))),
        Agent("chat", model=ScriptedModel(lambda request: f"{len(request.messages)} messages")),
    )
    return {agent.name: agent for agent in every}


async def obey(store, command, app, argument=None, currency="EUR"):
    """Carry out a command on the run that has its app's name, and return how that run stands."""
    async with Runner(agents(currency)[app], store=store, make_deps=lambda _: World()) as runner:
        match command:
            case "start":
                record = await runner.run("go", run_id=argument or app, session=app)
            case "answer":
                questions = (await runner.get(app)).questions
                answers = {q.call_id: argument[q.tool] for q in questions if q.tool in argument}
                async with runner.resume(app, answers=answers) as run:
                    record = await run.wait()
            case "abort":
                record = await runner.stop(app, Abort())
            case "list":
                return [record.status for record in await runner.runs()]
    return [record.status, record.text, sorted(question.tool for question in record.questions)]


def main():
    print(trioagent.__file__, flush=True)
    for line in sys.stdin:
        try:
            answer = trio.run(obey, *json.loads(line))
        except TrioAgentError as error:
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
