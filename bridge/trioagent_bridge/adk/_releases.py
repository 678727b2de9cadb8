"""This module settles what differs in public between the allowed releases of ADK.

Private names that differ between releases are in `_private_api.py`.
"""

import pydantic
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.version import __version__


def dump_agent_input(value: pydantic.BaseModel) -> str:
    """Return the text that an `AgentTool` gives its agent. Only ADK 2.14 lets it have aliases."""
    by_alias = None if __version__.startswith("2.14.") else False
    return value.model_dump_json(exclude_none=True, by_alias=by_alias)


async def append_events(
    service: BaseSessionService, session: Session, events: list[Event]
) -> list[Event]:
    """Store events in one call, or one by one on ADK 2.14, whose services take no batches."""
    if hasattr(service, "append_events"):
        return await service.append_events(session, events)
    return [await service.append_event(session=session, event=event) for event in events]


async def flush_session(service: BaseSessionService, **address: str) -> None:
    """Wait for a session's buffered writes, or for those of every session on ADK 2.14."""
    if hasattr(service, "flush_session"):
        await service.flush_session(**address)
    else:
        await service.flush()
