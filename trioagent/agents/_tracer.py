"""Where spans begin and end. `trioagent.otel` fills them in."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..records._events import Event
from ..records._parts import ToolCall
from ..records._record import Receipt, RunRecord
from ..records._request import ModelReply, ModelRequest

_NOTHING = contextlib.nullcontext()


class Tracer:
    """Each method gives a `with` block. What ends it is looked at as that is left."""

    def _run(self, record: Callable[[], RunRecord]) -> AbstractContextManager[object]:
        return _NOTHING

    def _step(self, agent: str, path: str) -> AbstractContextManager[object]:
        return _NOTHING

    def _model(
        self, model: Any, request: ModelRequest, replies: list[ModelReply]
    ) -> AbstractContextManager[object]:
        return _NOTHING

    def _tool(
        self, call: ToolCall, ending: Callable[[], tuple[Receipt, Event | None]]
    ) -> AbstractContextManager[object]:
        return _NOTHING


NO_TRACER = Tracer()
