"""This module gives the model clients the form of a schema that the bridge's models get too."""

from ..._schemas import portable_schema

__all__ = ["portable_schema"]
