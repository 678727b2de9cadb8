"""This module fetches the credentials that ADK's runner would have ready for a tool or toolset."""

from typing import Any

from google.adk.auth.auth_credential import AuthCredential
from google.adk.auth.auth_tool import AuthConfig
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset

from .._refusals import NO_SIGN_IN, Unsupported, adk_classes
from ._invocation import Invocation


async def authorize_toolset(
    toolset: BaseToolset, invocation: Invocation
) -> dict[str, AuthCredential]:
    if (config := toolset.get_auth_config()) is None:
        return {}
    if (credential := await _fetch(config, invocation)) is None:
        raise Unsupported(f"{type(toolset).__name__} has no credential, and {NO_SIGN_IN}")
    found = {str(config.credential_key): credential}
    invocation.context._invocation_context.credential_by_key.update(found)
    return found


async def authorize_tool(tool: BaseTool, invocation: Invocation) -> None:
    """Put an OpenAPI tool's OAuth credential in the state, for this call only.

    Such a tool asks no credential service, and looks only where a sign-in would have written.
    """
    rest: Any = tool
    if "RestApiTool" not in adk_classes(tool) or not rest.auth_scheme:
        return
    given = rest.auth_credential
    if given is None or not given.oauth2 or given.oauth2.access_token:
        return
    config = AuthConfig(
        auth_scheme=rest.auth_scheme, raw_auth_credential=given, credential_key=rest.credential_key
    )
    if (credential := await _fetch(config, invocation)) is not None:
        invocation.set_temporary(f"temp:{config.credential_key}", credential)


async def _fetch(config: AuthConfig, invocation: Invocation) -> AuthCredential | None:
    # This is imported late because it loads authlib.
    from google.adk.auth.credential_manager import CredentialManager

    # The config is copied, because the manager writes one user's token into it and all users share
    # it.
    manager = CredentialManager(config.model_copy(deep=True))
    return await manager.get_auth_credential(invocation.context)
