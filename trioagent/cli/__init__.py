"""This package is the `trioagent` command.

`_main.py` is the place to start, and the subcommands are in `commands` and `demo`.
"""

from ._main import main

__all__ = ["main"]
