"""This module reads the options of a model that the environment may give instead."""

import os


def option_or_variable(value: object, name: str, *variables: str) -> str:
    """Return the option `name` as it was given, or else the first of `variables` that is set."""
    if value is None:
        value = next(filter(None, map(os.environ.get, variables)), "")
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value.strip()
