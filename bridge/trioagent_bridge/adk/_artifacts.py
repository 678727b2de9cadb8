"""This module lets Trio code use an ADK artifact service, with ADK's JSON for its values.

The server answers ADK's artifact routes from it. What the server expects is written down in
`trioagent.server.adk._artifact_source`.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import pydantic
from google.adk.artifacts.base_artifact_service import ArtifactVersion, BaseArtifactService
from google.adk.errors.input_validation_error import InputValidationError
from google.genai import types

from ..into_asyncio._crossing import call_asyncio
from .context._services import Services

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]
# An app, a user and a session.
SessionNames: TypeAlias = tuple[str, str, str]


class OffersArtifacts:
    """A base of tools and toolsets, by which the server finds their artifact service."""

    _services: Services

    @property
    def _adk_artifacts(self) -> "AdkArtifacts | None":
        service = self._services.artifact_service
        return None if service is None else AdkArtifacts(service)


class AdkArtifacts:
    """An artifact service, each of whose methods runs on the asyncio loop."""

    def __init__(self, service: BaseArtifactService) -> None:
        self._service = service

    async def names(self, names: SessionNames) -> list[str]:
        return await _call(self._service.list_artifact_keys, names)

    async def versions(self, names: SessionNames, name: str) -> list[int]:
        return await _call(self._service.list_versions, names, filename=name)

    async def load(self, names: SessionNames, name: str, version: int | None) -> Json | None:
        part = await _call(self._service.load_artifact, names, filename=name, version=version)
        return None if part is None else _to_json(part, types.Part)

    async def metadata(self, names: SessionNames, name: str, version: int | None) -> Json | None:
        get = self._service.get_artifact_version
        found = await _call(get, names, filename=name, version=version)
        return None if found is None else _to_json(found, ArtifactVersion)

    async def all_metadata(self, names: SessionNames, name: str) -> list[Json]:
        found = await _call(self._service.list_artifact_versions, names, filename=name)
        return [_to_json(each, ArtifactVersion) for each in found]

    async def save(self, names: SessionNames, name: str, part: Json, metadata: Json | None) -> int:
        artifact = types.Part.model_validate(part)
        save = self._service.save_artifact
        return await _call(save, names, filename=name, artifact=artifact, custom_metadata=metadata)

    async def delete(self, names: SessionNames, name: str) -> None:
        await _call(self._service.delete_artifact, names, filename=name)


async def _call(method: Callable[..., Awaitable[T]], names: SessionNames, **more: object) -> T:
    """Call a method of the service on the asyncio loop.

    The server takes a `ValueError` for the client's mistake. So one is raised only if the service
    has refused its input.
    """
    app, user, session = names

    async def use_artifact_service() -> T:
        return await method(app_name=app, user_id=user, session_id=session, **more)

    try:
        return await call_asyncio(use_artifact_service)
    except InputValidationError as error:
        raise ValueError(str(error)) from None
    except UnicodeEncodeError:
        raise ValueError("a text has a lone surrogate, which this service cannot keep") from None
    except ValueError as error:
        raise RuntimeError("the artifact service failed") from error


def _to_json(value: pydantic.BaseModel, kind: type[pydantic.BaseModel]) -> Json:
    """Return only the fields of `kind`, because a service's subclass may have private ones."""
    fields = set(kind.model_fields)
    return value.model_dump(mode="json", by_alias=True, exclude_none=True, include=fields)
