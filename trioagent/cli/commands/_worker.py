"""This module is the `worker` command, which runs an app's runs for Temporal."""

import os
from argparse import Namespace

from ... import MemoryStore
from .._app import App
from .._console import Console
from .._outcomes import Exit, UsageError, checking_arguments
from .._signals import StopRequests

_VARIABLES = {
    "temporal": "TEMPORAL_ADDRESS",
    "namespace": "TEMPORAL_NAMESPACE",
    "tls": "TEMPORAL_TLS",
    "tls_ca": "TEMPORAL_TLS_SERVER_CA_CERT_PATH",
    "tls_cert": "TEMPORAL_TLS_CLIENT_CERT_PATH",
    "tls_key": "TEMPORAL_TLS_CLIENT_KEY_PATH",
    "tls_server_name": "TEMPORAL_TLS_SERVER_NAME",
}


def worker(args: Namespace, console: Console, stops: StopRequests) -> int:
    app = App.parse(args.app)
    flags = {name: value for flag, name in _VARIABLES.items() if (value := getattr(args, flag))}
    if any(name.startswith("TEMPORAL_TLS_") for name in flags):
        flags["TEMPORAL_TLS"] = "true"
    address = flags.get("TEMPORAL_ADDRESS") or os.environ.get("TEMPORAL_ADDRESS")
    # The error does not quote the address, because a URL may hold a password.
    if not address or set(address) & set("@/?"):
        raise UsageError(
            "give Temporal's address as --temporal HOST:PORT, or in TEMPORAL_ADDRESS; "
            "for a worker without Temporal, use `trioagent work`"
        )
    if args.concurrency < 1:
        raise UsageError("--concurrency must be 1 or more")
    with stops.interruptible():
        # This is imported late because it needs an extra, and brings asyncio with it.
        from trioagent_bridge.temporal._command import configure, work

        with checking_arguments():
            config = configure(flags)
        runner = app.load(args.store, or_default=False)
    if runner.store is None or isinstance(runner.store, MemoryStore):
        raise UsageError("the workers must share a store: give --store a file's path or a URL")
    assert runner.agent is not None
    queue = args.task_queue or runner.agent.name

    def ready() -> None:
        console.note(f"working on the task queue {queue} at {address}")

    try:
        work(
            runner,
            config,
            task_queue=queue,
            slots=args.concurrency,
            signalled=lambda: stops.signalled,
            ready=ready,
        )
    finally:
        stops.install()  # asyncio leaves the default handlers behind.
    return Exit.OK
