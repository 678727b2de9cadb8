"""Folders of ADK apps with graphs, for the tests of the front ends and of stored runs.

The stores in `tests/stored/format-1-graphs` are resumed with these apps, so a name or an edge may
be added, but not changed.
"""

import importlib
from pathlib import Path

import trio

APPS = Path(__file__).with_name("apps")


def module_of(name):
    """Import an app, and with it ADK, which most tests are spared."""
    return importlib.import_module(f"{__name__}.apps.{name}.agent")


def load(name):
    """Return an app as our agent, with nothing entered yet."""
    from google.adk.apps import App

    from trioagent_bridge.adk import from_adk

    module = module_of(name)
    work().clear()
    return from_adk(getattr(module, "app", None) or App(name=name, root_agent=module.root_agent))


def work():
    """Return the names of the shop's nodes, tools and models that have been entered."""
    return module_of("shop").ENTERED


async def until_shipping(runner):
    """Wait until the packer's payment is stored and its parcel is stuck, and return that run."""
    while True:
        for record in await runner.runs(status="running"):
            if "ship" in work() and "completed" in [each.status for each in record.receipts]:
                return record
        await trio.sleep(0.01)
