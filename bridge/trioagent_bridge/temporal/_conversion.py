"""This module makes it cheap for our workflows to decode and encode large payloads.

Temporal fails a workflow's task after two seconds on the clock, however busy the machine is, and
one payload can hold a million values. Left alone, the SDK copies a dataclass value by value before
it encodes it, checks each key that it decodes, and decodes each update twice. Python's garbage
collector can take ten times as long over the new lists as their parsing did. Nothing here changes
a payload or a command.
"""

import contextlib
import dataclasses
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.converter import (
    AdvancedJSONEncoder,
    CompositePayloadConverter,
    DefaultPayloadConverter,
    JSONPlainPayloadConverter,
    JSONTypeConverter,
    PayloadConverter,
)
from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails

from ._answers import collector_paused
from ._instances import Create
from ._payloads import Reply
from ._signals import put_off_excess

_LARGE_SIZE = 64 * 1024
_OBJECT = dict[str, Any]


def convert_cheaply(create: Create, details: WorkflowInstanceDetails) -> WorkflowInstance:
    """Return an instance of a workflow whose tasks spend as little time on payloads as they can."""
    json = _JSONConverter()
    # The faster converter takes the place of Temporal's default one only, so a user's own is kept.
    # The factory is a method of the client's `DataConverter`, which says which one it is.
    owner = getattr(details.payload_converter_factory, "__self__", None)
    if getattr(owner, "payload_converter_class", None) is DefaultPayloadConverter:
        details = dataclasses.replace(details, payload_converter_factory=json.among_the_defaults)
    instance = create(details)
    activate = instance.activate

    def activate_cheaply(act: WorkflowActivation) -> WorkflowActivationCompletion:
        put_off_excess(act)
        with collector_paused() if act.ByteSize() > _LARGE_SIZE else contextlib.nullcontext():
            try:
                return activate(act)
            finally:
                json.forget()

    instance.activate = activate_cheaply  # type: ignore[method-assign]
    return instance


class _Encoder(AdvancedJSONEncoder):
    """Encodes a dataclass without first copying each value that is in it."""

    def default(self, o: Any) -> Any:
        if dataclasses.is_dataclass(o) and not isinstance(o, type):
            return {field.name: getattr(o, field.name) for field in dataclasses.fields(o)}
        return super().default(o)


class _Shortcuts(JSONTypeConverter):
    """Decodes the two types that a payload can hold thousands of, without checking their fields."""

    def to_typed_value(self, hint: type, value: Any) -> Any:
        if hint == _OBJECT and type(value) is dict:
            return value
        if hint is Reply:
            return Reply(value["call_id"], value["attempt"], value["value"])
        return JSONTypeConverter.Unhandled


class _JSONConverter(JSONPlainPayloadConverter):
    """Temporal's JSON converter, but for the shortcuts above and a cache of one update.

    The SDK decodes an update for its validator, and again for its handler. Neither changes the
    value, so a large one is decoded once.
    """

    def __init__(self) -> None:
        super().__init__(encoder=_Encoder, custom_type_converters=[_Shortcuts()])
        self._update: tuple[bytes, Any] | None = None

    def among_the_defaults(self) -> PayloadConverter:
        defaults = DefaultPayloadConverter.default_encoding_payload_converters
        return CompositePayloadConverter(
            *(self if each.encoding == self.encoding else each for each in defaults)
        )

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        if type_hint != _OBJECT or len(data := payload.data) <= _LARGE_SIZE:
            return super().from_payload(payload, type_hint)
        if self._update is None or self._update[0] != data:
            self._update = data, super().from_payload(payload, type_hint)
        return self._update[1]

    def forget(self) -> None:
        self._update = None
