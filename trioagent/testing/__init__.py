"""Test an agent without a model, and at every point where a stop can land."""

from ._audit import Violation, audit
from ._explore import RaceFound, Report, explore
from ._scenario import Fault, Scenario, ScenarioError, Schedule
from ._scripted import ScriptedModel, call
from ._strategies import reasons, schedules

__all__ = [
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
