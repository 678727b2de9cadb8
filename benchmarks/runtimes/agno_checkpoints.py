"""Agno with checkpoints, which store the run after each batch of tool calls."""

import functools

from . import _agno

open_agent = functools.partial(_agno.open_agent, checkpoint="tool-batch")
open_client = functools.partial(_agno.open_client, checkpoint="tool-batch")
