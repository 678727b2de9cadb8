"""Test an agent without a model."""

from ._scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
