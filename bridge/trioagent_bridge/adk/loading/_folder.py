"""This module imports an agent folder as `adk run` does, and converts the agent that it finds."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from google.adk.apps.app import App
from google.adk.auth.credential_service.in_memory_credential_service import (
    InMemoryCredentialService,
)
from google.adk.cli.utils import service_factory
from google.adk.workflow import BaseNode

from trioagent import BaseAgent, Runner, TrioAgentError

from .._from_adk import from_adk
from ._env import load_env

# Shorter values, such as "1" and "TRUE", are not secrets, and may occur in any text.
_SHORTEST_SECRET = 5


def load_adk(folder: str | os.PathLike[str]) -> BaseAgent:
    """Load the `app` or the `root_agent` of an agent folder, and convert it with `from_adk`.

    As `adk run` does, this loads the nearest `.env`, puts the folder and its parent on `sys.path`,
    and supplies artifact, memory and credential services.

    An error from the folder's own code is raised as it is. But if its text shows a value from the
    `.env`, a `TrioAgentError` without that value is raised instead.
    """
    return _load(folder)[0]


def runner_of(folder: str | os.PathLike[str]) -> Runner:
    """Return the command line's runner for a folder.

    Its app has the name that ADK would give it, so that it finds imported sessions.
    """
    agent, app = _load(folder)
    return Runner(agent, app=app)


def _load(given: str | os.PathLike[str]) -> tuple[BaseAgent, str]:
    folder = Path(given).resolve()
    if not folder.is_dir():
        raise TrioAgentError(f"there is no folder {folder}: name the one that has agent.py")
    values = load_env(folder)
    try:
        found = _find(folder)
        name = found.name if isinstance(found, App) else folder.name
        # The root is wrapped in an app, because `from_adk` would make a tool of a bare graph
        # workflow.
        app = found if isinstance(found, App) else App(name=found.name, root_agent=found)
        assert app.root_agent is not None
        agent = from_adk(app, **_services(folder, name, app.root_agent.name))
    except Exception as error:
        if (text := _without(values, str(error))) == str(error):
            raise
        raise TrioAgentError(f"{folder} does not load: {type(error).__name__}: {text}") from None
    return agent, name


def _find(folder: Path) -> App | BaseNode:
    misfit = ""
    for module in _modules(folder):
        if isinstance(app := getattr(module, "app", None), App):
            return app
        if isinstance(root := getattr(module, "root_agent", None), BaseNode):
            return root
        if isinstance(root, App):
            misfit = f"{module.__name__}.root_agent is an App: name it `app`"
        elif isinstance(root or getattr(module, "agent", None), BaseAgent | Runner):
            misfit = f"{folder} has trioagent's own agent: run {module.__file__}, not its folder"
        elif root is not None:
            misfit = f"{module.__name__}.root_agent is of type {type(root).__name__}: use an agent"
    if (config := folder / "root_agent.yaml").is_file():
        from google.adk.agents.config_agent_utils import from_config

        return from_config(str(config))
    raise TrioAgentError(
        misfit
        or f"{folder} has no ADK agent: name the folder whose agent.py or __init__.py defines "
        "`root_agent` or `app`, or that has a root_agent.yaml"
    )


def _modules(folder: Path) -> Iterator[ModuleType]:
    for place in map(str, (folder, folder.parent)):
        if place not in sys.path:
            sys.path.insert(0, place)
    if not any(map(Path.exists, (folder / "__init__.py", folder / "agent.py", folder / "agent"))):
        return
    importlib.invalidate_caches()
    spec = None if "." in folder.name else importlib.util.find_spec(folder.name)
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    # A folder with no `__init__.py` gives way to a file of its name in it, such as agent/agent.py.
    if not any(place and Path(place).resolve().is_relative_to(folder) for place in places):
        raise TrioAgentError(
            f"{folder} cannot be imported as {folder.name}, a name that has a dot or is another "
            "module's: rename the folder"
        )
    yield (package := importlib.import_module(folder.name))
    if hasattr(package, "__path__") and importlib.util.find_spec(f"{folder.name}.agent"):
        yield importlib.import_module(f"{folder.name}.agent")


def _services(folder: Path, *apps: str) -> dict[str, Any]:
    return {
        "artifact_service": service_factory.create_artifact_service_from_options(
            base_dir=folder.parent, app_name_to_dir=dict.fromkeys(apps, folder.name)
        ),
        "memory_service": service_factory.create_memory_service_from_options(
            base_dir=folder.parent
        ),
        "credential_service": InMemoryCredentialService(),
    }


def _without(values: Mapping[str, str], text: str) -> str:
    """Return `text` with each of the `.env` values replaced by its variable's name."""
    for name, value in sorted(values.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}").replace(repr(value)[1:-1], f"${name}")
    return text
