"""This module turns the APP argument into a runner, or explains why it cannot."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Self

import attrs

from .. import BaseAgent, Runner, TrioAgentError
from .._extras import require_extra
from ._outcomes import AppError, describe
from ._stores import store_named

_DEFAULT_NAMES = ("agent", "root_agent")
_FORMS = "APP is file.py, file.py:name, package.module:name or the folder of an ADK agent"


@attrs.frozen
class App:
    """A parsed APP argument.

    `source` is a module's name or an absolute path, so it stays valid if the app changes folder.
    """

    source: str
    name: str | None
    is_folder: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        if os.path.isdir(folder := os.path.expanduser(text)):
            return cls(os.path.abspath(folder), None, is_folder=True)
        source, colon, name = text.rpartition(":")
        if text.endswith(".py") or not colon:
            source, name = text, ""
        if source.endswith(".py"):
            source = os.path.abspath(os.path.expanduser(source))
        elif not all(part.replace("-", "_").isidentifier() for part in source.split(".")):
            raise AppError(f"{text!r} names no Python file, module or folder: {_FORMS}")
        return cls(source, name or None)

    def __str__(self) -> str:
        return self.source if self.name is None else f"{self.source}:{self.name}"

    def load(self, store: str | None, *, or_default: bool = True) -> Runner:
        """Return the runner, on the store that `--store` names, or its own, or the default."""
        # The store's path is settled first, because the app may change folder as it loads.
        named = store_named(store)
        runner = self._load()
        keeps_its_own = store is None and (runner.store is not None or not or_default)
        return runner if keeps_its_own else runner.with_store(named)

    def _load(self) -> Runner:
        if self.is_folder:
            return self._load_folder()
        is_file = self.source.endswith(".py")
        if is_file and not os.path.isfile(self.source):
            raise AppError(f"there is no file {self.source}: check the path; {_FORMS}")
        try:
            module = _import_file(self.source) if is_file else _import_module(self.source)
            names = _DEFAULT_NAMES if self.name is None else (self.name,)
            found = {name: getattr(module, name) for name in names if hasattr(module, name)}
        except BaseException as error:
            raise AppError(self._explain(error)) from None
        for value in found.values():
            if _is_app(value):
                return value if isinstance(value, Runner) else Runner(value)
        if any(_is_adk(value) for value in found.values()):
            raise AppError(f"{self} is ADK's: give its folder as APP, or wrap it in from_adk(...)")
        raise AppError(f"{self._what_is_wrong(found)}: {self._what_to_name(module)}")

    def _load_folder(self) -> Runner:
        require_extra("adk", f"the ADK agent folder {self.source}")
        from trioagent_bridge.adk.loading._folder import runner_of

        try:
            return runner_of(self.source)
        except TrioAgentError as error:
            raise AppError(str(error)) from None
        except BaseException as error:
            raise AppError(self._explain(error)) from None

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, ModuleNotFoundError) and f"{self.source}.".startswith(
            f"{error.name}."
        ):
            return f"there is no module {self.source}: install it, or check the name; {_FORMS}"
        if isinstance(error, SystemExit):
            return (
                f"{self.source} exited as it was imported, with {describe(error)}: "
                'deal with the cause, or put that code under `if __name__ == "__main__":`'
            )
        return f"{self.source} does not import, because of {describe(error)}: fix it, and try again"

    def _what_is_wrong(self, found: dict[str, object]) -> str:
        for name, value in found.items():
            if isinstance(value, Runner):
                return f"{self.source}:{name} is a Runner with no agent"
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            return f"{self.source}:{name} is of type {kind}, not a trioagent Agent or Runner"
        return f"{self.source} has nothing named {self.name or ' or '.join(_DEFAULT_NAMES)}"

    def _what_to_name(self, module: ModuleType) -> str:
        names = [f":{name}" for name, value in vars(module).items() if _is_app(value)]
        return (
            f"end APP with {' or '.join(names)}" if names else "define `agent = Agent(...)` in it"
        )


def _is_app(value: object) -> bool:
    return isinstance(value.agent if isinstance(value, Runner) else value, BaseAgent)


def _is_adk(value: object) -> bool:
    return any(kind.__module__.startswith("google.adk.") for kind in type(value).__mro__)


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(path: str) -> ModuleType:
    folder, file = os.path.split(os.path.realpath(path))
    sys.path.insert(0, folder)
    # The module is registered under its own name, so that a neighbour which imports it gets the
    # same one.
    name = file.removesuffix(".py").replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
