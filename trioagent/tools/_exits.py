"""Making `sys.exit` in a tool an error of that call alone.

argparse and click call `sys.exit` on bad input, and a tool's input comes from a model. If that
ended the process, the model could stop every run of a worker, and then those of each worker that
picks its run up.

A signal handler may call `sys.exit` too, in the middle of whatever code is running. That exit does
mean the process, so it is left alone.
"""

import signal
import traceback

import trio

from ..records._values import describe_error
from ..stopping._exits import leaves


def raise_exit_as_error(error: BaseException) -> None:
    """Raise `RuntimeError` in place of `error`, if the user's code has called `sys.exit`.

    A cancel in the same group is dropped, because Trio raises it again at the next checkpoint.
    """
    errors = leaves(error)
    exits = [each for each in errors if isinstance(each, SystemExit)]
    if not exits or any(map(_comes_from_a_signal, exits)):
        return
    if all(isinstance(each, SystemExit | Exception | trio.Cancelled) for each in errors):
        # argparse exits while it handles the error that says what was wrong.
        why = f" after {describe_error(cause)}" if (cause := exits[0].__context__) else ""
        raise RuntimeError(f"it called sys.exit({exits[0].code!r}){why}") from error


def _comes_from_a_signal(exit: SystemExit) -> bool:
    """Return whether a signal handler is in the exit's traceback.

    A handler may have been replaced since, or be inside a partial. It can then still be told by its
    argument, which is the frame that it has interrupted.
    """
    handlers = [getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals]
    for frame, _ in traceback.walk_tb(exit.__traceback__):
        values = list(frame.f_locals.values())
        values += [item for each in values if type(each) is tuple for item in each]  # For `*args`.
        has_frame = frame.f_back is not None and any(each is frame.f_back for each in values)
        if has_frame or frame.f_code in handlers:
            return True
    return False
