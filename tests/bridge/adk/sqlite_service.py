"""ADK's SQLite session service, without the warning that making one causes."""

import gc
import warnings

from google.adk.sessions.sqlite_session_service import SqliteSessionService


def sqlite_sessions(path):
    """ADK leaves a connection open on a file that exists, which Python 3.13 and later warn of."""
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "unclosed database", ResourceWarning)
            service = SqliteSessionService(str(path))
            gc.collect(0)
    finally:
        gc.enable()
    return service
