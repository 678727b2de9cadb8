"""This module holds what an ADK runner would supply to the code that it runs."""

import os
from collections.abc import Mapping

import attrs
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.apps.app import EventsCompactionConfig, ResumabilityConfig
from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.auth.auth_credential import AuthCredential
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.memory.base_memory_service import BaseMemoryService
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.workflow import BaseNode

from .._running import THREADS_VARIABLE


def _threads_by_default() -> bool:
    given = os.environ.get(THREADS_VARIABLE, "").strip().lower()
    if given not in ("", "1", "true", "0", "false"):
        raise ValueError(
            f"{THREADS_VARIABLE} must be 1, for sync tools in threads, or 0, for them on the loop"
        )
    return given not in ("0", "false")


@attrs.frozen(kw_only=True, repr=False)
class Services:
    """The services, plugins and place in the agent tree of one ADK component.

    `threads` says whether sync tools leave the loop, and is to be given to `call_adk`.
    `credentials` are those of a tool's toolset, by key. A tool or toolset that was wrapped by
    itself has no `agent`, and none of the fields that follow it.
    """

    artifact_service: BaseArtifactService | None = None
    memory_service: BaseMemoryService | None = None
    credential_service: BaseCredentialService | None = None
    threads: bool = attrs.field(factory=_threads_by_default)
    credentials: Mapping[str, AuthCredential] = attrs.field(factory=dict)
    agent: BaseNode | None = None
    root: BaseNode | None = None
    branches: Mapping[str, str] = attrs.field(factory=dict)
    plugins: PluginManager = attrs.field(factory=PluginManager)
    compaction: EventsCompactionConfig | None = None
    resumability: ResumabilityConfig | None = None
    context_cache: ContextCacheConfig | None = None
    nested: bool = False

    @property
    def compacts(self) -> bool:
        """Whether the session is compacted as a run ends. A nested one is not used again."""
        return self.compaction is not None and not self.nested
