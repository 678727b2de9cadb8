"""This module is the `serve` command, which serves an app over HTTP."""

import contextlib
import functools
import os
import sys
from argparse import Namespace
from collections.abc import Callable

import trio

from ... import Runner
from .._app import App
from .._console import Console
from .._outcomes import Exit, Failure, UsageError, checking_arguments
from .._signals import StopRequests

_TOKEN = "TRIOAGENT_TOKEN"
_OPEN_FILES = 65_536


def serve(args: Namespace, console: Console, stops: StopRequests) -> int:
    app = App.parse(args.app)
    return listen(lambda: app.load(args.store), args, console, stops)


def listen(
    load: Callable[[], Runner], args: Namespace, console: Console, stops: StopRequests
) -> int:
    """Serve the runner that `load` returns, as the serving flags say."""
    if args.port > 65535:
        raise UsageError("--port must be from 0 to 65535")
    # The token is taken out of the environment, so that the subprocesses of tools do not inherit
    # it.
    token = os.environ.pop(_TOKEN, None) or None
    with stops.interruptible():
        from ... import server  # This is imported late because it needs an extra.

        runner = load()
    limits = {"max_runs": args.max_runs, "max_body_size": args.max_body_size}
    with checking_arguments():
        app = server.create_app(
            runner,
            token=token,
            hosts=[args.host, *args.allow_host],
            origins=args.allow_origin,
            **{name: limit for name, limit in limits.items() if limit is not None},
        )
    start = functools.partial(
        server.serve, app, host=args.host, port=args.port, no_auth=args.no_auth, finish=args.finish
    )

    async def announce_and_serve() -> None:
        async with trio.open_nursery() as tasks:
            try:
                url = await tasks.start(start)
            except PermissionError as error:
                if error.errno is not None:
                    raise _cannot_listen(args, error) from None
                raise UsageError(
                    f"anyone who can reach {args.host} could use the agent: "
                    f"set {_TOKEN} to a secret, or add --no-auth"
                ) from None
            except OSError as error:
                raise _cannot_listen(args, error) from None
            if console.json:
                console.send({"type": "Listening", "url": url})
            else:
                console.say(f"Serving on {url}")

    _allow_many_sockets()
    stops.run(announce_and_serve)
    return Exit.OK


def _cannot_listen(args: Namespace, error: OSError) -> Failure:
    return Failure(
        f"cannot serve on {args.host} port {args.port} ({error}): try another --host or --port",
        kind="CannotListen",
    )


def _allow_many_sockets() -> None:
    """Raise the limit on open files, which is usually 1,024. A streaming client costs two."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 < soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
