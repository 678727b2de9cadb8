"""This module is the asyncio half of `trioagent worker`: it connects, and runs the worker."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Mapping

from temporalio.client import Client
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.worker import Worker

from trioagent import Runner, TrioAgentError

from ..into_trio._runner import wrap_runner
from ._plugin import AgentPlugin


class TemporalError(TrioAgentError):
    """Temporal cannot be reached, or refuses this worker."""


def configure(overrides: Mapping[str, str]) -> ClientConnectConfig:
    """Read Temporal's own environment variables, of which the command's flags replace some."""
    try:
        return ClientConfig.load_client_connect_config(
            disable_file=True, override_env_vars={**os.environ, **overrides}
        )
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"the settings for Temporal cannot be used ({error}): "
            "check the --tls flags and the TEMPORAL_ variables"
        ) from None


def work(
    runner: Runner,
    config: ClientConnectConfig,
    *,
    task_queue: str,
    slots: int,
    signalled: Callable[[], bool],
    ready: Callable[[], None],
) -> None:
    """Work until SIGTERM or Ctrl-C, and return once the live runs are handed over."""

    async def serve() -> None:
        # The runner is entered here as well as in the plugin, so that an error of the app or its
        # store is not blamed on Temporal.
        async with wrap_runner(runner):
            try:
                worker = Worker(
                    await Client.connect(**config),
                    task_queue=task_queue,
                    plugins=[AgentPlugin(runner)],
                    max_concurrent_activities=slots,
                )
                ready()
                await worker.run()
            except (RuntimeError, ValueError) as error:
                raise _explain(error, config) from None

    async def main() -> None:
        task = asyncio.create_task(serve())

        def leave() -> None:
            # A second cancel would cut the worker's shutdown short.
            if not task.cancelling():
                task.cancel()
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        with _on_signals(leave):
            if signalled():
                leave()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    asyncio.run(main())


@contextlib.contextmanager
def _on_signals(callback: Callable[[], None]) -> Iterator[None]:
    """Have the running loop call `callback` at SIGTERM or Ctrl-C."""
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            try:
                loop.add_signal_handler(number, callback)
            except NotImplementedError:  # The loops of Windows have no such handlers.
                before = signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))
                stack.callback(signal.signal, number, before)
        yield


def _explain(error: Exception, config: ClientConnectConfig) -> TemporalError:
    cause = str(error)
    for secret in filter(None, [config.get("api_key"), *config.get("rpc_metadata", {}).values()]):
        cause = cause.replace(str(secret), "...")
    return TemporalError(
        f"cannot work for Temporal at {config['target_host']} ({cause}): "
        "check the address, the namespace, TLS and TEMPORAL_API_KEY"
    )
