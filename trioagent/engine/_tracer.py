"""Where spans begin and end, and what else is measured.

`trioagent.otel` fills them in. It needs an extra and sits above the engine, so the engine knows
it only by this base class.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..records._calls import Receipt
from ..records._events import Event
from ..records._parts import ToolCall
from ..records._questions import Questions
from ..records._record import RunRecord
from ..records._request import ModelReply, ModelRequest
from ..tools._effect import EffectContext

# What stands in for a span in a run that is not traced.
NO_SPAN = contextlib.nullcontext()


class Tracer(ABC):
    """A span is a `with` block, which looks at how the work ended as it is left."""

    @abstractmethod
    def _picked_up(self, record: RunRecord, *, lease_lapsed: bool) -> None:
        """Take note that `recover` has claimed a run."""

    @abstractmethod
    def _repeated(self, tool: str) -> None:
        """Take note that a tool is entered again for a call that was cut off."""

    @abstractmethod
    def _committed(self, seconds: float) -> None:
        """Take note of how long an owner has waited for one of its writes."""

    @abstractmethod
    def _run(
        self,
        record: Callable[[], RunRecord],
        stored: Callable[[], tuple[Sequence[Event], Questions]],
    ) -> AbstractContextManager[object]:
        """Return the span of one block of a run. `stored` gives its events, and the run's waits."""

    @abstractmethod
    def _step(self, agent: str, path: str) -> AbstractContextManager[object]:
        """Return the span of one step of a composed agent."""

    @abstractmethod
    def _model(
        self, model: Any, request: ModelRequest, replies: list[ModelReply]
    ) -> AbstractContextManager[object]:
        """Return the span of one request. `replies` gets the reply, if one comes."""

    @abstractmethod
    def _effect(
        self, name: str, role: str, ctx: EffectContext, args: Mapping[str, Any], results: list[Any]
    ) -> AbstractContextManager[object]:
        """Return the span of one call of an "effect", of its "check" or of its "undo".

        `results` gets what the function returns, if it does.
        """

    @abstractmethod
    def _tool(
        self, call: ToolCall, ending: Callable[[], tuple[Receipt, Event | None]]
    ) -> AbstractContextManager[object]:
        """Return the span of one attempt. `ending` gives its receipt and its outcome."""
