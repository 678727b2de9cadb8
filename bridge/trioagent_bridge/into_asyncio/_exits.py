"""This module makes `sys.exit` in a sync tool on the asyncio loop an error of that call alone.

argparse and click end in it. The loop may be on the main thread, where a signal handler can call it
in the middle of any code. That exit does mean the process, so it is left alone.
"""

import contextlib
import signal
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def exit_as_error() -> Iterator[None]:
    try:
        yield
    except SystemExit as exit:
        if _comes_from_a_signal(exit):
            raise
        # argparse prints its complaint, and exits while it handles the error that has the words.
        why = f" after {type(cause).__name__}: {cause}" if (cause := exit.__context__) else ""
        raise RuntimeError(f"it called sys.exit({exit.code!r}){why}") from exit


def _comes_from_a_signal(exit: SystemExit) -> bool:
    """A handler that is no longer installed is known by its argument, the interrupted frame."""
    handlers = [getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals]
    return any(
        frame.f_code in handlers
        or (frame.f_back is not None and id(frame.f_back) in map(id, frame.f_locals.values()))
        for frame, _ in traceback.walk_tb(exit.__traceback__)
    )
