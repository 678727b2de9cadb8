"""Test an agent without a model, and at every point where a stop can land."""

import importlib
from typing import TYPE_CHECKING

from ._scripted import ScriptedModel, call
from ._service import FakeService

# The race kit is loaded at first use: it imports `trio.testing`, and that imports pytest.
if TYPE_CHECKING:
    from .races._explore import explore
    from .races._promises import Violation
    from .races._results import RaceFound, Report
    from .races._scenario import NO_ANSWER, Scenario, ScenarioError
    from .races._schedule import Fault, Schedule
    from .races._strategies import reasons, schedules
    from .races.checks._audit import audit
else:

    def __getattr__(name):
        modules = "_scenario", "_schedule", "_results", "checks._audit", "_strategies", "_explore"
        for module in modules if name in __all__ else ():
            if name in (names := vars(importlib.import_module(f".races.{module}", __name__))):
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "NO_ANSWER",
    "FakeService",
    "Fault",
    "RaceFound",
    "Report",
    "Scenario",
    "ScenarioError",
    "Schedule",
    "ScriptedModel",
    "Violation",
    "audit",
    "call",
    "explore",
    "reasons",
    "schedules",
]
