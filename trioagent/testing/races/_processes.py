"""Does a list of jobs in forked processes, and gives their results back in the list's order.

A fork is the only way to hand a closure to another process. But not every platform has one, and a
forked process can crash, or hang on a lock that a thread of its parent held. So nothing depends on
the processes: when one fails in any way the results end, and the caller does the remaining jobs.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

logger = logging.getLogger("trioagent")


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_processes(
    function: Callable[[Job], Result], jobs: Sequence[Job], processes: int, timeout: float
) -> Generator[Result, None, None]:
    """Yield the results of the first jobs: of all of them, unless something goes wrong.

    It yields none if there would be only one process. No job may take over `timeout` seconds.
    Closing the generator kills the processes.
    """
    processes = min(processes, len(jobs))
    if processes < 2 or not hasattr(os, "fork"):
        return
    pids: list[int] = []
    pipes: list[Any] = []
    try:
        for first in range(processes):
            _start(function, jobs[first::processes], pids, pipes)
        for index in range(len(jobs)):
            pipe = pipes[index % processes]
            if not pipe.poll(timeout):
                raise TimeoutError(f"a schedule took over {timeout:.0f} s")
            if not (results := pipe.recv()):
                return  # The job has raised, and will again when the caller does it.
            yield results[0]
    except (EOFError, OSError) as error:
        cause = str(error) or "it has died"
        logger.warning("explore goes on in one process, as a forked one has failed: %s", cause)
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):  # The program may ignore SIGCHLD.
                os.waitpid(pid, 0)
        for pipe in pipes:
            pipe.close()


def _start(
    function: Callable[[Job], object], jobs: Sequence[Job], pids: list[int], pipes: list[Any]
) -> None:
    """Fork a process for some jobs, and add it to `pids` and `pipes`."""
    _flush()  # Otherwise the child would print again what is still in a buffer.
    reader, writer = multiprocessing.Pipe(duplex=False)
    pipes.append(reader)
    # A Ctrl-C must not land before the child is noted, nor make it unwind its parent's stack.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with warnings.catch_warnings():
            # Python warns that a fork may hang if there are threads. The timeout deals with that.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if not pid:
            _work(function, jobs, writer, pipes)
        pids.append(pid)
    finally:
        writer.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _work(
    function: Callable[[Job], object], jobs: Sequence[Job], writer: Any, readers: list[Any]
) -> NoReturn:
    """Send each result in a tuple, or an empty tuple for a job that raises.

    Ctrl-C stays blocked here, because the parent deals with it. If the parent is killed, the next
    result has no reader, which ends this process too.
    """
    try:
        for reader in readers:
            reader.close()
        for job in jobs:
            try:
                results: tuple[object, ...] = (function(job),)
            except BaseException:
                results = ()
            _flush()
            writer.send(results)
    finally:
        os._exit(0)  # The parent's exit handlers and finalizers are not this process's to run.


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
