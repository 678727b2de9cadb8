"""This module loads an agent folder's `.env`. None of its messages quotes a value from the file."""

import codecs
import io
import logging
import os
from pathlib import Path

import dotenv
from dotenv.parser import parse_stream
from google.adk.utils.env_utils import is_env_enabled

from trioagent import TrioAgentError

logger = logging.getLogger("trioagent")


def load_env(folder: Path) -> dict[str, str]:
    """Load the nearest `.env` in or above `folder`, and return what it has.

    Variables that are set already stay as they are.
    """
    files = (place / ".env" for place in (folder, *folder.parents))
    path = next(filter(os.path.isfile, files), None)
    if path is None or is_env_enabled("ADK_DISABLE_LOAD_DOTENV"):
        return {}
    text, before = _readable_lines(path), dict(os.environ)
    values = dotenv.dotenv_values(stream=io.StringIO(text))
    try:
        dotenv.load_dotenv(stream=io.StringIO(text), override=True)
    except (ValueError, OSError):
        raise TrioAgentError(
            f"{path} has a name or a value that this system's environment cannot hold: "
            "look for a name with `=` in it, or for characters that the locale lacks"
        ) from None
    finally:
        os.environ.update(before)
    return {name: value for name, value in values.items() if value}


def _readable_lines(path: Path) -> str:
    kept = []
    for binding in parse_stream(io.StringIO(_read(path), newline=None)):
        text, line = binding.original
        if binding.error:
            line += text.removesuffix(text.lstrip()).count("\n")
            logger.warning("%s:%d is skipped: write NAME=value, and close its quotes", path, line)
        else:
            kept.append(text)
    return "".join(kept)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TrioAgentError(f"{path} cannot be read ({error.strerror}): fix its access") from None
    # UTF-16 is what Windows PowerShell's `>` writes.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise TrioAgentError(f"{path} is not UTF-8 text: save it as UTF-8")
    return text
