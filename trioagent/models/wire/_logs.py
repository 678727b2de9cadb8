"""This module keeps our secrets out of what other libraries log while they send our requests.

httpx logs every URL, which may hold a key, and the mcp package logs the id of each session. Neither
has a setting to stop that, so their loggers get a filter. The filter acts only in the tasks that
send our requests, and leaves the rest of the program's log as it is.
"""

import contextvars
import functools
import logging
from collections.abc import Callable
from typing import TypeAlias

Hide: TypeAlias = Callable[[str], str]

# A filter sees only the records of its own logger, and not those of the loggers below that.
_LOGGERS = (
    *("httpx", "httpx2", "httpcore2.http11"),
    *("mcp.client.streamable_http", "mcp.client.oauth", "mcp.client.auth.oauth2"),
)

_hide = contextvars.ContextVar[Hide | None]("trioagent.hide_in_logs", default=None)


def hide_in_logs(hide: Hide) -> contextvars.Token[Hide | None]:
    """Pass what those libraries log in this task through `hide`, until the token is reset."""
    _add_filters()
    return _hide.set(hide)


# This is not done at import, because a later `dictConfig` would disable the loggers that it made.
@functools.cache
def _add_filters() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_without_secrets)


def _without_secrets(record: logging.LogRecord) -> bool:
    if (hide := _hide.get()) is not None:
        message = record.getMessage()
        if (hidden := hide(message)) != message:
            record.msg, record.args = hidden, ()
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
            if (hidden := hide(traceback)) != traceback:
                # The error itself is dropped, because some handlers would format it anew.
                record.exc_info, record.exc_text = None, hidden
    return True
