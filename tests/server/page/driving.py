"""A real server on loopback, in a thread of its own, and what a person does on its page."""

import concurrent.futures
import contextlib
import functools
import socket

import attrs
import trio

from tests.server.page.timing import retimed
from tests.support.basics import scripted
from trioagent import AgentTool, Runner
from trioagent.testing import call

PATIENCE = 60
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE * 1000)
    return expect(locator)


@attrs.define
class Served:
    url: str
    runner: Runner
    token: trio.lowlevel.TrioToken
    ending: trio.Event

    def run(self, function, *args):
        async def bounded():
            with trio.fail_after(PATIENCE):
                return await function(*args)

        return trio.from_thread.run(bounded, trio_token=self.token)

    def do(self, function):
        trio.from_thread.run_sync(function, trio_token=self.token)

    def record(self):
        return self.run(self.runner.runs)[0]

    def last_event(self, run_id):
        """Wait until a run is at rest, and return its last event."""

        async def follow():
            return [event async for event in self.runner.events(run_id)][-1]

        return self.run(follow)


async def host(runner, listener, started, prefix, options):
    from hypercorn import Config
    from hypercorn.trio import serve
    from starlette.applications import Starlette
    from starlette.routing import Mount

    from trioagent.server import create_app

    ending = trio.Event()
    inner = app = create_app(runner, **options)
    if prefix:
        app = Starlette(routes=[Mount(prefix, inner)], lifespan=inner.lifespan)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}/"
    config = Config.from_mapping(bind=f"fd://{listener.detach()}", graceful_timeout=0.1)
    async with trio.open_nursery() as nursery:
        await nursery.start(
            functools.partial(serve, retimed(app), config, shutdown_trigger=ending.wait)
        )
        started.set_result(Served(url, runner, trio.lowlevel.current_trio_token(), ending))


@contextlib.contextmanager
def serving(agent, prefix="", store=None, **options):
    runner = Runner(agent, store=store) if store else Runner(agent)
    started = concurrent.futures.Future()
    listener = socket.create_server(("127.0.0.1", 0))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        ended = thread.submit(trio.run, host, runner, listener, started, prefix, options)
        served = next(concurrent.futures.as_completed([started, ended])).result()
        try:
            yield served
        finally:
            served.do(served.ending.set)
            ended.result()


def say(page, text="go"):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def press(within, name):
    """Press a button, and again if it has moved just then, as the guard refuses such a click."""
    button = within.get_by_role("button", name=name, exact=True)
    page = button.page
    page.evaluate("window.pressed = null")
    for _ in range(10):
        button.click()
        if page.evaluate("pressed !== null"):
            return
    raise AssertionError(f"{name} takes no click")


def reaches(page, status):
    expect(page.locator("#status")).to_have_text(status)


def row(page, name):
    return page.locator(f'#timeline .row[data-name="{name}"]')


def nested(gate):
    inner = scripted(call("gate"), "packed", name="warehouse", tools=[gate.tool])
    return scripted(
        call("warehouse", request="pack"), "sent", name="shop", tools=[AgentTool(inner)]
    )
