"""What an adapter is made of, and what it is given in each process."""

import contextlib
import functools
import http.client
import inspect
import json
import os
import re
import signal
from collections.abc import Callable, Sequence

import anyio
import attrs

from . import _script

# No event says in every runtime that a finished result is stored, so each is given this long.
SETTLE = 0.5

TOOL_SCENES = ("tool", "parallel", "nested")
PLAIN_SCENES = (*TOOL_SCENES, "text")
KILLED = "if the process is killed"
TOOL_RAISES = "if the tool raises"
TOOL_PAUSES = "if the tool pauses itself"
FROM_APPROVAL = "from a state saved at an approval"
CALLER_REPAIRS = "if the caller writes the missing results"


@attrs.frozen
class Way:
    """One use of a runtime's API. A `catch` is what more it needs, and makes a yes a partly."""

    name: str
    act: Callable
    catch: str = ""


@attrs.frozen(kw_only=True)
class Stop(Way):
    """A way to start a run and stop it, with the ways in which another process may go on."""

    next_turns: Sequence[Way] = ()
    resumes: Sequence[Way] = ()
    give_ups: Sequence[Way] = ()
    scenes: Sequence[str] = PLAIN_SCENES
    options: dict = attrs.Factory(dict)


class Stage:
    """The model's address, a folder that later processes inherit, and the tools' bodies."""

    def __init__(self, port, scene, folder, options, *, first):
        self.url = f"http://127.0.0.1:{port}"
        self.scene = scene
        self.folder = folder
        self.options = options
        self._port = port
        self._first = first
        self._text = ""
        self._midway = anyio.Event()
        self._stopped = anyio.Event()

    def note(self, what, subject="", detail=""):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", "/note", json.dumps([what, subject, detail]))
            connection.getresponse().read()

    def charges(self, tool):
        return _script.CHARGERS.get(self.scene) == tool

    async def charge(self, key):
        """Have the bank, which is the server, take money under `key`, and return a receipt."""
        self.note("charged", key)
        if self.scene == "charging" and self._first:
            self._midway.set()
            await anyio.sleep_forever()
        return f"receipt<{key}>"

    def refund(self, key, how):
        self.note("refunded", key, how)

    def refund_receipts(self, stored, how):
        """Refund each charge whose receipt stands anywhere in the object `stored`."""
        for key in set(re.findall(r"receipt<([^>]+)>", repr(stored))):
            self.refund(key, how)

    async def work(self, tool, call_id):
        """Be a tool that uses no means of its runtime for a charge, but for the call's id."""
        if not self.charges(tool):
            return await self.finish(tool, call_id)
        receipt = await self.charge(call_id)
        with self.refunding_if_aborted(call_id):
            return f"{await self.finish(tool, call_id)}, {receipt}"

    @contextlib.contextmanager
    def refunding_if_aborted(self, key):
        try:
            yield
        except BaseException:
            if self.scene == "aborted":
                self.refund(key, "by an `except` in the tool")
            raise

    async def finish(self, tool, call_id):
        """Do the rest of a tool's work, after any charge.

        At first `slow` outlasts the stop, or raises `options["raises"]` at it.
        """
        self.note("entered", tool, call_id)
        if tool == "slow" and self._first:
            self._midway.set()
            try:
                await self._stopped.wait()
                if error := self.options.get("raises"):
                    raise error()
                await anyio.sleep(_script.PATIENCE)
            except BaseException:
                self.note("cut off", tool, call_id)
                raise
        self.note("returned", tool, call_id)
        return _script.result_of(tool)

    def hear(self, text):
        """Take streamed text as the caller gets it, and say whether the reply is under way."""
        self._text += text
        if _script.FIRST_WORDS in self._text:
            self._midway.set()
        return self._midway.is_set()

    def stopping(self):
        self.note("stop")
        self._stopped.set()

    async def linger(self):
        """Wait until the long reply is over, so that no client's or process's end cuts it off."""
        await anyio.to_thread.run_sync(self.note, "left")

    async def stop_midway(self, work, stop=None):
        """Await `work()`, and call `stop()` in the slow tool or the long reply."""

        async def watch():
            await self._midway.wait()
            await anyio.sleep(SETTLE)
            self.stopping()
            if stop is not None and inspect.isawaitable(stopped := stop()):
                with anyio.move_on_after(10, shield=True):  # The stop may outlast the work.
                    await stopped

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            try:
                await work()
            except Exception as error:
                self.note("raised", type(error).__name__, str(error))
            group.cancel_scope.cancel()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def refund_by_caller(read_stored):
    """Make the way to give a run up that needs no more of a runtime than a stored result."""
    act = functools.partial(_refund_by_caller, read_stored)
    return Way("the caller reads the run", act, "if the caller finds the charge in the stored run")


async def _refund_by_caller(read_stored, stage):
    stage.refund_receipts(await read_stored(stage), "by the caller")
