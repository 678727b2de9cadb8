"""This module fetches the credentials that ADK's runner would have ready for a tool or toolset."""

import asyncio
from typing import Any

from google.adk.auth.auth_credential import AuthCredential
from google.adk.auth.auth_tool import AuthConfig
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset

from .._refusals import adk_classes
from ._invocation import Invocation


async def authorize_toolset(
    toolset: BaseToolset, invocation: Invocation
) -> dict[str, AuthCredential] | None:
    """Return a toolset's credentials by key, or None if its user has yet to sign in."""
    if (config := toolset.get_auth_config()) is None:
        return {}
    if (credential := await _fetch(config, invocation)) is None:
        return None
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
    context, key = invocation.context, f"temp:{config.credential_key}"
    if key not in context.actions.state_delta:
        if (credential := await _fetch(config, invocation)) is not None:
            invocation.set_temporary(key, credential)
        return
    # The user has signed in for this call. The service's token may have expired, so the new one is
    # used, and is saved in its place.
    credential = await asyncio.to_thread(context.get_auth_response, config)
    if not (credential and credential.oauth2 and credential.oauth2.access_token):
        context.state[key] = None  # The code was refused, so the tool is to ask again.
    elif invocation.adk.credential_service is not None:
        config.exchanged_auth_credential = credential
        await context.save_credential(config)


async def _fetch(config: AuthConfig, invocation: Invocation) -> AuthCredential | None:
    # This is imported late because it loads authlib.
    from google.adk.auth.credential_manager import CredentialManager

    # The config is copied, because the manager writes one user's token into it and all users share
    # it.
    manager = CredentialManager(config.model_copy(deep=True))
    return await manager.get_auth_credential(invocation.context)
