"""An agent for the command line, with a script in place of a model, so that it needs no key.

    trioagent run examples/billing.py "Is invoice 42 paid?"

Press Ctrl-C while it waits for the bank, and resume it with the command that it prints.
"""

import trio

from trioagent import Agent
from trioagent.testing import ScriptedModel, call


async def find_invoice(number: str) -> dict:
    """Look up an invoice by its number."""
    return {"number": number, "total": 120}


async def ask_bank(number: str) -> str:
    """Ask the bank whether an invoice has been paid."""
    await trio.sleep(2)
    return "paid"


agent = Agent(
    "billing",
    # With a real model: OpenAIChat("some-model")
    model=ScriptedModel(
        [call("find_invoice", number="42"), call("ask_bank", number="42"), "Invoice 42 is paid."]
    ),
    instruction="Answer questions about invoices. Be brief.",
    tools=[find_invoice, ask_bank],
)
