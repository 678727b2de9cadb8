"""This module runs `trioagent` in the other processes that the demo needs."""

import functools
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import trio

from .._outcomes import Exit, Failure


async def run_elsewhere(
    *words: str,
    expect: Exit = Exit.OK,
    env: Mapping[str, str] | None = None,
    kill_after: Callable[[], Awaitable[None]] | None = None,
) -> int:
    """Run a command to its end, or kill it once `kill_after` returns, and return its pid."""
    was_killed = False

    async def kill(moment: Callable[[], Awaitable[None]]) -> None:
        nonlocal was_killed
        await moment()
        process.kill()
        was_killed = True

    with tempfile.TemporaryFile() as output:
        start = functools.partial(
            trio.run_process,
            [sys.executable, "-m", "trioagent", *words],
            stdout=output,
            stderr=output,
            # The process starts in the package's parent, so that no file in the user's folder can
            # stand in for a module.
            cwd=Path(__file__).parents[3],
            env={**os.environ, **(env or {})},
            check=False,
        )
        async with trio.open_nursery() as tasks:
            process = await tasks.start(start)
            assert isinstance(process, trio.Process)
            async with trio.open_nursery() as killing:
                if kill_after is not None:
                    killing.start_soon(kill, kill_after)
                await process.wait()
                killing.cancel_scope.cancel()
        if not (was_killed if kill_after else process.returncode == expect):
            output.seek(0)
            said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(f"`trioagent {words[0]}` exited with {process.returncode}: {said}")
    return process.pid
