"""The `worker` command. The bridge is loaded by name, late, as it brings asyncio with it."""

import importlib
import os
from argparse import Namespace
from types import ModuleType

from .. import MemoryStore
from ._app import App
from ._console import Console
from ._outcomes import Exit, MissingExtra, UsageError, checking_arguments
from ._stops import Stops
from ._stores import reader_of

_VARIABLES = {
    "temporal": "TEMPORAL_ADDRESS",
    "namespace": "TEMPORAL_NAMESPACE",
    "tls": "TEMPORAL_TLS",
    "tls_ca": "TEMPORAL_TLS_SERVER_CA_CERT_PATH",
    "tls_cert": "TEMPORAL_TLS_CLIENT_CERT_PATH",
    "tls_key": "TEMPORAL_TLS_CLIENT_KEY_PATH",
    "tls_server_name": "TEMPORAL_TLS_SERVER_NAME",
}


def worker(args: Namespace, console: Console, stops: Stops) -> int:
    # Paths are settled first, since the app may change folder.
    app, store = App.parse(args.app), reader_of(args.store).store
    assert store is not None
    flags = {name: value for flag, name in _VARIABLES.items() if (value := getattr(args, flag))}
    if any(name.startswith("TEMPORAL_TLS_") for name in flags):
        flags["TEMPORAL_TLS"] = "true"
    address = flags.get("TEMPORAL_ADDRESS") or os.environ.get("TEMPORAL_ADDRESS")
    # It is not quoted, since a URL may hold a password.
    if not address or set(address) & set("@/?"):
        raise UsageError("give Temporal's address as --temporal HOST:PORT, or in TEMPORAL_ADDRESS")
    if args.concurrency < 1:
        raise UsageError("--concurrency must be 1 or more")
    with stops.at_once():
        bridge = _bridge()
        with checking_arguments():
            config = bridge.configure(flags)
        runner = app.load()
    if args.store is not None:
        runner = runner.with_store(store)
    if runner.store is None or isinstance(runner.store, MemoryStore):
        raise UsageError("the workers must share a store: give --store a file's path or a URL")
    assert runner.agent is not None
    queue = args.task_queue or runner.agent.name

    def ready() -> None:
        console.note(f"working on the task queue {queue} at {address}")

    try:
        bridge.work(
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


def _bridge() -> ModuleType:
    try:
        return importlib.import_module("trioagent_bridge.temporal._command")
    except ModuleNotFoundError as error:
        if error.name != "temporalio":
            raise
        raise MissingExtra(
            "worker needs the temporal extra: pip install 'trioagent[temporal]'"
        ) from None
